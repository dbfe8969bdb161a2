"""The audit of everyrank's own shards, against their manifests."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset

from everyrank.core.ranks import Ranks
from everyrank.data.audit.findings import Findings, in_batches
from everyrank.data.shards.codec import KEY
from everyrank.data.shards.manifest import DATASET, differences
from everyrank.data.shards.reader import REPAIR
from everyrank.data.shards.stream import ShardStream
from everyrank.data.sources.listing import existing_shards
from everyrank.data.sources.settings import DatasetKind
from everyrank.utils.checks import check_result
from everyrank.utils.errors import ShardError
from everyrank.utils.progress import Progress
from everyrank.utils.storage import read_record, sha256_of


class _Keys(IterableDataset[tuple[int, str, str]]):
    """Yields each sample's key (-1 if it cannot be read), its shard, and the error if any."""

    def __init__(self, streams: list[ShardStream]) -> None:
        self._streams = streams

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        for stream in self._streams:
            split = stream.dataset
            paths = [str(split.folder / shard.name) for shard in split.manifest.shards]
            shard_of = split.index["shard"]
            for position in stream.worker_positions():
                try:
                    yield int(split[position][KEY]), paths[shard_of[position]], ""
                except ShardError as error:
                    yield -1, paths[shard_of[position]], str(error).removesuffix(f". {REPAIR}")


def _compare_files(stream: ShardStream, ranks: Ranks) -> dict[str, str]:
    folder = stream.dataset.folder
    files = [(name, path) for name, path in existing_shards(folder).items() if path.exists()]
    mine = {
        name: (path.stat().st_size, sha256_of(path))
        for name, path in files[ranks.rank :: ranks.size]
    }
    found = {name: facts for part in ranks.all_gather_object(mine) for name, facts in part.items()}
    faults = differences(stream.dataset.manifest.files, found)
    return {str(folder / name): f"{folder / name}: {fault}" for name, fault in faults.items()}


def audit_shards(dataset: DatasetKind, folder: Path, ranks: Ranks) -> Findings:
    splits = read_record(folder / DATASET, "dataset")["splits"]
    streams = [ShardStream(folder / split) for split in splits]
    damaged = {path: fault for s in streams for path, fault in _compare_files(s, ranks).items()}

    # Keys count from 0 across the splits. Any other key is tallied in the last place.
    expected = sum(splits.values())
    seen = np.zeros(expected + 1, np.int32)
    errors: dict[str, str] = {}
    shards, batches = set(), 0
    total = sum(map(len, streams))
    progress = Progress(f"audit {folder.name}, rank 0", total, "sample", shown=ranks.is_rank_zero)
    for batch in in_batches(_Keys(streams), dataset.audit.batch, dataset.audit.workers):
        batches += 1
        shards |= {shard for _, shard, _ in batch}
        errors |= {shard: error for _, shard, error in batch if error}
        np.add.at(seen, [min(key, expected) for key, _, _ in batch if key >= 0], 1)
        progress.advance(len(batch))

    row = {
        "rank": ranks.rank,
        "shards": len(shards),
        "batches": batches,
        "samples": int(seen.sum()),
    }
    for of_rank in ranks.all_gather_object(errors):
        damaged = of_rank | damaged
    ranks.all_reduce(torch.from_numpy(seen))
    missing = int((seen[:-1] == 0).sum())
    repeated = int((seen[:-1] - 1).clip(min=0).sum() + seen[-1])
    detail = (
        f"{int(seen.sum()):,} of the manifests' {expected:,} samples were read; "
        f"{missing:,} missing, {repeated:,} repeated or unknown"
    )
    return Findings(
        shards=sum(len(stream.dataset.manifest.shards) for stream in streams),
        ranks=ranks.all_gather_object(row),
        damaged=sorted(damaged.values()),
        checks=[check_result("exactly_once", missing + repeated, 0, detail)],
        fix=REPAIR,
    )
