"""Reads the same samples from everyrank's shards or litdata's chunks. Prints samples a second."""

import sys
import time
from functools import cache, partial

import litdata
from torch.utils.data import DataLoader

from everyrank import ShardDataset, ShardStream, collate

LOADER = {"batch_size": 256, "num_workers": 2, "collate_fn": collate}
open_shards = cache(ShardDataset)


def sample_of(shards: str, position: int) -> dict:
    return open_shards(shards)[position]


def main() -> None:
    way, shards, chunks = sys.argv[1:]
    count, started = len(ShardDataset(shards)), time.perf_counter()
    if way == "convert":
        # Uncompressed, which is litdata's default and its fastest.
        litdata.optimize(partial(sample_of, shards), [*range(count)], chunks, chunk_bytes="16MB")
    else:
        if way == "litdata":
            # By default it decodes 256 samples at once, and under a shuffle may do so repeatedly.
            samples = litdata.StreamingDataset(chunks, shuffle=True, batch_decode=0)
            loader = litdata.StreamingDataLoader(samples, **LOADER)
        else:
            loader = DataLoader(ShardStream(shards, shuffle=True), **LOADER)
        keys = {key for batch in loader for key in batch["__key__"]}
        if len(keys) != count:
            raise SystemExit(f"read {len(keys)} of {count} samples")
    print(count / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
