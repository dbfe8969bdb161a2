"""Shards and trains on this processor and on emulated ones, and compares the hashes.

It needs qemu-x86_64, from Debian's qemu-user. The exit status is 0 if all shards and portable runs
have one hash, and the control without the pins has several.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mido
import numpy as np
import yaml
from common import write_study
from PIL import Image

from everyrank.study.portability import numpy_targets, with_pins

HERE = Path(__file__).parent
NATIVE, CONTROL = "native", "control_unpinned"


def write_sources(folder: Path) -> dict:
    """Write small sources that go through decoding, resizing, imputing and statistics."""
    random = np.random.RandomState(0)
    for number in range(30):
        path = folder / f"pictures/{number % 3}/{number}.{('jpg', 'png', 'webp')[number // 10]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.randint(0, 256, (37 + number, 53, 3), np.uint8)).save(path)
    (folder / "songs").mkdir()
    for number in range(10):
        song = mido.MidiFile()
        track = song.add_track()
        for pitch in 60 + random.randint(-2, 3, 30).cumsum():
            track.append(mido.Message("note_on", note=pitch, velocity=80))
            track.append(mido.Message("note_off", note=pitch, time=240))
        song.save(folder / f"songs/{number}.mid")
    rows = [f"{a},{b if b > 0.1 else ''},{a * b}" for a, b in random.rand(50, 2).tolist()]
    (folder / "rows.csv").write_text("\n".join(["a,b,y", *rows]))
    table = {"label": "y", "label_type": "number", "missing": "mean"}
    return {
        "pictures": {"kind": "images", "source": folder / "pictures", "image_size": 8},
        "songs": {"kind": "midi", "source": folder / "songs"},
        "rows": {"kind": "table", "source": folder / "rows.csv"} | table,
        "digits": {"kind": "images", "source": "mnist-5k"},
    }


def experiments(steps: int) -> dict:
    brief = {"portable": True, "parity_steps": 0, "check_repeatable": False, "evaluate_every": 0}
    brief |= {"max_test_samples": 2, "stall_timeout": 3600}
    tiny = brief | {"steps": steps, "global_batch": 2, "micro_batch": 2}
    cnn = tiny | {"task": "cnn", "dataset": "pictures", "schedule": {"name": "cosine"}}
    model = {"width": 16, "layers": 1, "heads": 2, "feed_forward": 24, "max_seq_len": 16}
    model |= {"dropout": 0.1, "generate": {"samples": 0}}
    llama = tiny | {"task": "piano", "dataset": "songs", "keep_best": False, "model": model}
    quickstart = yaml.safe_load((HERE.parent / "config/quickstart.yaml").read_text())
    # Two steps with every shape that it trains on: full micro-batches, then an epoch's last.
    its_shapes = {"sweep": {}, "epochs": 1, "max_samples": 160}
    return {
        "cnn": cnn,
        "llama": llama,
        "llama_long_rows": llama | {"steps": 2, "model": model | {"max_seq_len": 256}},
        "mlp": tiny | {"task": "mlp", "dataset": "rows", "steps": 10},
        "quickstart_cnn": quickstart["experiments"]["cnn"] | brief | its_shapes,
        "cnn_two_threads": cnn | {"steps": 3, "threads": 2},
        CONTROL: cnn | {"steps": 3, "portable": False},
    }


def work(study: Path, *options: str, processor: str = NATIVE) -> dict:
    """Run portable_worker.py, and return what it found."""
    command = [sys.executable, HERE / "portable_worker.py", study, *options]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if "--portable" in options:
        environment = with_pins(environment)
    if processor != NATIVE:
        command = ["qemu-x86_64", "-cpu", processor, *command]
        # NumPy's AVX2 argsort returns a wrong order under qemu 7.2, and the right one on real
        # processors. The control must not differ for that reason.
        environment["NPY_DISABLE_CPU_FEATURES"] = " ".join(numpy_targets())
    log = study.with_name("portable.log" if "--portable" in options else "unpinned.log")
    with log.open("w") as output:
        done = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    if done.returncode:
        raise SystemExit(f"{log.read_text()}\nfailed on the processor {processor}")
    return json.loads(next(line for line in log.read_text().splitlines() if line.startswith("{")))


def hashes_on(processor: str, folder: Path, datasets: dict, steps: int) -> dict[str, str]:
    (folder / processor).mkdir()
    study = write_study(folder / processor, datasets, experiments(steps))
    # The pipeline shards without the pins. The others shard with them, to differ the more.
    if processor == NATIVE:
        unpinned, portable = work(study, "--shard"), work(study, "--portable")
    else:
        portable = work(study, "--portable", "--shard", processor=processor)
        unpinned = work(study, processor=processor)
    print(f"{processor}: {portable['processor']}", flush=True)
    return unpinned["hashes"] | portable["hashes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--emulate", nargs="+", default=["Haswell", "EPYC"], metavar="QEMU_CPU")
    arguments = parser.parse_args()
    if not shutil.which("qemu-x86_64"):
        raise SystemExit("qemu-x86_64 is not on PATH. On Debian: apt-get install qemu-user")
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as pool:
        datasets = write_sources(Path(temporary))

        def on(processor: str) -> dict[str, str]:
            return hashes_on(processor, Path(temporary), datasets, arguments.steps)

        columns = list(pool.map(on, [NATIVE, *arguments.emulate]))
    print(" " * 20, *(f"{name:<12}" for name in (NATIVE, *arguments.emulate)))
    agrees = {}
    for name in columns[0]:
        hashes = [column[name] for column in columns]
        agrees[name] = len(set(hashes)) == 1
        print(f"{name:<20}", *(one[:12] for one in hashes), "same" if agrees[name] else "DIFFER")
    control_agrees = agrees.pop(CONTROL)
    if not all(agrees.values()):
        raise SystemExit("Hashes that should be portable differ.")
    if control_agrees:
        raise SystemExit("The control has one hash too, so these processors show nothing.")


if __name__ == "__main__":
    main()
