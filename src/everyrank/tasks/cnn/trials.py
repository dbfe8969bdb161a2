"""Generated images, for `everyrank doctor`."""

import struct
from pathlib import Path
from typing import Any

import numpy as np


def trials(folder: Path, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
    count, side = 60, 12
    images = np.random.RandomState(0).randint(0, 256, (count, side, side), np.uint8)
    labels = np.arange(count, dtype=np.uint8) % 3
    header = struct.pack(">IIII", 0x803, count, side, side)
    (folder / "images-idx3-ubyte").write_bytes(header + images.tobytes())
    (folder / "labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, count) + labels.tobytes())
    cnn = {"task": "cnn", "global_batch": 18, "micro_batch": 6}
    experiments = {"cnn": cnn, "cnn_ddp": cnn | {"strategy": "ddp"}}
    return {"kind": "images", "source": str(folder)}, experiments
