"""Writes a few of Fashion-MNIST's product photos as PNG files, in a folder for each class.

Write them:    python examples/few_photos.py data/photos [FOLDER_OF_IDX_FILES]
Train on them: make STUDY=config/fine_tune.yaml
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from everyrank.data.sources.downloads import fetch
from everyrank.data.sources.images.settings import Images
from everyrank.utils.errors import reported

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"
FOR_EACH_CLASS = {"train": 20, "test": 50}
PREFIXES = {"train": "train", "test": "t10k"}


def read(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def write_photos(out: Path, source: Path) -> None:
    for split, count in FOR_EACH_CLASS.items():
        images = read(source / f"{PREFIXES[split]}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read(source / f"{PREFIXES[split]}-labels-idx1-ubyte.gz", 8)
        for label, name in enumerate(CLASSES.split()):
            (out / split / name).mkdir(parents=True, exist_ok=True)
            for place in np.flatnonzero(labels == label)[:count]:
                Image.fromarray(images[place]).save(out / split / name / f"{place}.png")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with reported():
        clothes = Images(kind="images", source="fashion-mnist")
        write_photos(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else fetch(clothes))
