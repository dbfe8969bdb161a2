"""The audit of everyrank's own shards, against their manifests."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from everyrank.core.ranks import Ranks
from everyrank.data.audit.outcome import Outcome, in_batches
from everyrank.data.shards.codec import GROUP, KEY, ORDER, STRATUM
from everyrank.data.shards.manifest import DATASET, differences, fold_folder, with_validation
from everyrank.data.shards.reader import REPAIR, ShardDataset
from everyrank.data.shards.stream import ShardStream
from everyrank.data.sources.listing import existing_shards
from everyrank.data.sources.settings import SPLITS, DatasetKind
from everyrank.data.sources.split_checks import check_split, tested_once
from everyrank.data.sources.split_settings import Split
from everyrank.data.sources.splits import DROPPED, TEST, TRAIN, UNASSIGNED, VALIDATION, Assignment
from everyrank.utils.checks import check_result
from everyrank.utils.errors import DataError, ShardError
from everyrank.utils.progress import Progress
from everyrank.utils.storage import Record, read_record, sha256_of


class _Note(NamedTuple):
    key: int
    """-1 if the sample cannot be read."""
    shard: str
    error: str
    split_keys: dict[str, str]


class _Notes(IterableDataset[_Note]):
    def __init__(self, streams: list[ShardStream]) -> None:
        self._streams = streams

    def __iter__(self) -> Iterator[_Note]:
        for stream in self._streams:
            split = stream.dataset
            paths = [str(split.folder / shard.name) for shard in split.manifest.shards]
            shard_of = split.index["shard"]
            for position in stream.worker_positions():
                shard = paths[shard_of[position]]
                try:
                    sample = split[position]
                except ShardError as error:
                    yield _Note(-1, shard, str(error).removesuffix(f". {REPAIR}"), {})
                    continue
                split_keys = {f: sample[f] for f in (GROUP, ORDER, STRATUM) if f in sample}
                yield _Note(int(sample[KEY]), shard, "", split_keys)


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


def _assignment(folder: Path, stored: np.ndarray) -> Assignment:
    """Return the split whose index lists each stored sample, or `UNASSIGNED` if several do."""
    chosen, listed = np.full(len(stored), DROPPED, np.uint8), np.zeros(len(stored), np.int64)
    for name in read_record(folder / DATASET, "dataset")["splits"]:
        places = np.searchsorted(stored, ShardDataset(folder / name).index["key"])
        chosen[places] = SPLITS.index(name)
        np.add.at(listed, places, 1)
    chosen[listed > 1] = UNASSIGNED
    return chosen


def _view_of(folder: Path, chosen: Assignment, stored: np.ndarray) -> Assignment:
    """Return the assignment that runs which choose get."""
    if (view := with_validation(folder)) == folder:
        return chosen
    cut = _assignment(view, stored)
    if TEST not in chosen and TEST in cut:  # The source's only held-out part is tested on.
        chosen = np.where(chosen == VALIDATION, np.uint8(TEST), chosen)
    if np.where(chosen == TRAIN, np.isin(cut, (TEST, UNASSIGNED)), cut != chosen).any():
        raise DataError(f"{view}: its train and validation are not parts of {folder / 'train'}")
    return cut


def _check_split(
    folder: Path, record: Record, stored: np.ndarray, by_rank: list[dict[str, dict[int, str]]]
) -> list[Record]:
    found = defaultdict[str, dict[int, str]](dict)
    for of_rank in by_rank:
        for field, values in of_rank.items():
            found[field] |= values
    keys = {field: [values[key] for key in stored.tolist()] for field, values in found.items()}
    split, folds = Split.model_validate(record["settings"]["split"]), record.get("folds", ())
    places = [fold_folder(folder, fold) for fold in range(1, len(folds) + 1)] or [folder]
    assignments = [_assignment(place, stored) for place in places]
    checks = check_split(split, keys, assignments, record.get("largest_unit"))
    if folds:
        dropped = sum(len(stored) - sum(fold["splits"].values()) for fold in folds)
        checks.append(tested_once(assignments, split, dropped))
    if all(check["passed"] for check in checks):
        views = [_view_of(*pair, stored) for pair in zip(places, assignments, strict=True)]
        checks += [check for check in check_split(split, keys, views) if not check["passed"]]
    return checks


def audit_shards(dataset: DatasetKind, folder: Path, ranks: Ranks) -> Outcome:
    record = read_record(folder / DATASET, "dataset")
    splits = record["splits"]
    streams = [ShardStream(folder / split) for split in splits]
    damaged = {path: fault for s in streams for path, fault in _compare_files(s, ranks).items()}

    # Keys count from 0 across the splits and what was dropped. Others go in the last place.
    expected, dropped = sum(splits.values()), record.get("dropped", 0)
    seen = np.zeros(expected + dropped + 1, np.int32)
    errors: dict[str, str] = {}
    shards, batches = set(), 0
    split_keys: dict[str, dict[int, str]] = defaultdict(dict)
    total = sum(map(len, streams))
    progress = Progress(f"audit {folder.name}, rank 0", total, "sample", shown=ranks.is_rank_zero)
    for batch in in_batches(_Notes(streams), dataset.audit.batch, dataset.audit.workers):
        batches += 1
        shards |= {note.shard for note in batch}
        errors |= {note.shard: note.error for note in batch if note.error}
        np.add.at(seen, [min(note.key, len(seen) - 1) for note in batch if note.key >= 0], 1)
        for note in batch:
            for field, value in note.split_keys.items():
                split_keys[field][note.key] = value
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
    missing = abs(int((seen[:-1] == 0).sum()) - dropped)
    repeated = int((seen[:-1] - 1).clip(min=0).sum() + seen[-1])
    detail = (
        f"{int(seen.sum()):,} of the manifests' {expected:,} samples were read; "
        f"{missing:,} missing, {repeated:,} repeated or unknown"
    )
    checks = [check_result("exactly_once", missing + repeated, 0, detail)]
    by_rank = ranks.all_gather_object(split_keys)
    if ranks.is_rank_zero and not (damaged or missing or repeated):
        try:
            checks += _check_split(folder, record, np.flatnonzero(seen), by_rank)
        except DataError as error:
            damaged[str(folder)] = str(error).removesuffix(f". {REPAIR}")
    return Outcome(
        shards=sum(len(stream.dataset.manifest.shards) for stream in streams),
        ranks=ranks.all_gather_object(row),
        damaged=sorted(damaged.values()),
        checks=checks,
        fix=REPAIR,
    )
