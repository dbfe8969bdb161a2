"""The usual ways through shards of pickles, none of which checks anything. Prints meshes a second.

It loads pickles as they are, so give it only the shards that the benchmark has written.
"""

import pickle
import sys
import tarfile
import time
from multiprocessing import Pool
from pathlib import Path
from typing import BinaryIO

import zstandard
from webdataset import autodecode, tariterators


def _decompressed(path: Path) -> BinaryIO:
    return zstandard.ZstdDecompressor().stream_reader(path.open("rb"), read_across_frames=True)


def with_tarfile(path: Path) -> int:
    with tarfile.open(fileobj=_decompressed(path), mode="r|", bufsize=1 << 15) as archive:
        return sum("faces" in pickle.loads(archive.extractfile(m).read()) for m in archive)


def with_webdataset(path: Path) -> int:
    # Its stages, fed from zstandard: that is faster than a `pipe:zstd -dc` address.
    files = tariterators.tar_file_expander([{"url": str(path), "stream": _decompressed(path)}])
    samples = map(autodecode.Decoder([]), tariterators.group_by_keys(files))
    return sum("faces" in sample["pkl"] for sample in samples)


def with_zstd(path: Path) -> None:
    stream, buffer = _decompressed(path), bytearray(1 << 18)
    while stream.readinto(buffer):
        pass


def main() -> None:
    way, folder, expected, processes = sys.argv[1:]
    read = {"tarfile": with_tarfile, "webdataset": with_webdataset, "zstd": with_zstd}[way]
    with Pool(int(processes)) as pool:
        started = time.perf_counter()
        counts = pool.map(read, sorted(Path(folder).iterdir()), chunksize=1)
        seconds = time.perf_counter() - started
    if way != "zstd" and sum(counts) != int(expected):
        raise SystemExit(f"read {sum(counts)} of {expected} meshes")
    print(int(expected) / seconds)


if __name__ == "__main__":
    main()
