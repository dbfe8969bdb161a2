"""The audit of existing shards, read in place. The first clean one records their manifest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch.utils.data import IterableDataset

from everyrank.core.ranks import Ranks
from everyrank.data.audit.outcome import Outcome, in_batches
from everyrank.data.shards.manifest import MANIFEST, differences, recorded_shards
from everyrank.data.shards.stream import worker_place
from everyrank.data.shards.zstd import CompressedTar
from everyrank.data.sources.base import Reader, Rejected, reader_of
from everyrank.data.sources.causes import by_cause
from everyrank.data.sources.settings import DatasetKind
from everyrank.utils.checks import check_result
from everyrank.utils.errors import ShardError
from everyrank.utils.findings.splits import UNCHECKED_SHARDS, UNEVEN_SHARDS
from everyrank.utils.progress import Progress
from everyrank.utils.storage import Record, digest_of, write_record

_IN_MANIFEST = ("name", "samples", "bytes", "xxh128")


@dataclass
class _Reading:
    name: str
    bytes: int
    samples: int = 0
    xxh128: str = ""
    checksummed: bool = True
    fault: str = ""
    rejected: list[Rejected] = field(default_factory=list)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def share_by_size(shards: dict[str, Path], parts: int) -> list[dict[str, Path]]:
    """Deal whole shards out, the largest first, each to the part that has the least so far."""
    shares: list[dict[str, Path]] = [{} for _ in range(parts)]
    loads = [0] * parts
    for name in sorted(shards, key=lambda name: -_size(shards[name])):
        lightest = loads.index(min(loads))
        shares[lightest][name] = shards[name]
        loads[lightest] += _size(shards[name]) + 1
    return shares


class _Readings(IterableDataset[_Reading]):
    def __init__(self, shards: dict[str, Path], reader: Reader) -> None:
        self._shards, self._reader = shards, reader

    def __iter__(self) -> Iterator[_Reading]:
        worker, workers = worker_place()
        for name, path in share_by_size(self._shards, workers)[worker].items():
            reading = _Reading(name, _size(path))
            archive = CompressedTar(path, self._reader.dataset.limits)
            try:
                for item in self._reader.read_shard(name, archive):
                    if isinstance(item, Rejected):
                        reading.rejected.append(item)
                    else:
                        reading.samples += 1
                reading.xxh128, reading.checksummed = archive.xxh128, archive.checksummed
            except ShardError as error:
                reading.fault, reading.rejected = str(error), []
            yield reading


def _review(rows: list[Record], readings: list[_Reading]) -> None:
    idle = [str(row["rank"]) for row in rows if not row["samples"]]
    fewest, most = (pick(row["batches"] for row in rows) for pick in (min, max))
    if fewest != most:
        UNEVEN_SHARDS.report(
            f"these shards cannot be split, and ranks get between {fewest:,} and {most:,} batches"
            + (f" (idle: rank {', '.join(idle)})" if idle else "")
            + ". Plain data-parallel training on them would hang; repack: true balances them."
        )
    if unchecked := sum(not reading.checksummed for reading in readings):
        UNCHECKED_SHARDS.report(
            f"{unchecked:,} shards have no checksums of their own, so a byte that changed before "
            "the first audit may go unnoticed. Later changes are caught by the manifest."
        )


def _count_checks(dataset: DatasetKind, samples: int, rejected: list[Rejected]) -> list[Record]:
    checks = []
    if dataset.on_bad_file == "fail":
        listed = "".join(f"\n    {cause}" for cause in by_cause(rejected))
        detail = f"{len(rejected):,} members are not readable samples"
        detail += f"; mend them, or add 'on_bad_file: skip':{listed}" if rejected else ""
        checks.append(check_result("members_readable", len(rejected), 0, detail))
    if dataset.expect_samples or not samples:
        detail = f"found {samples:,} samples; expect_samples is {dataset.expect_samples or 'unset'}"
        checks.append(
            check_result("expect_samples", abs(samples - (dataset.expect_samples or 1)), 0, detail)
        )
    return checks


def audit_existing(dataset: DatasetKind, folder: Path, ranks: Ranks) -> Outcome:
    shards, manifest = dataset.existing_shards(), folder / MANIFEST
    held = recorded_shards(manifest)
    mine, own = share_by_size(shards, ranks.size)[ranks.rank], []
    total = sum(map(_size, mine.values()))
    progress = Progress(f"audit {folder.name}, rank {ranks.rank}", total or None, "B")
    for reading in in_batches(_Readings(mine, reader_of(dataset)), None, dataset.audit.workers):
        own.append(reading)
        progress.advance(reading.bytes)

    rows, by_rank = [], ranks.all_gather_object(own)
    for rank, of_rank in enumerate(by_rank):
        samples = sum(reading.samples for reading in of_rank)
        batches = math.ceil(samples / dataset.audit.batch)
        rows.append({"rank": rank, "shards": len(of_rank), "batches": batches, "samples": samples})
    readings = sorted((r for of_rank in by_rank for r in of_rank), key=lambda r: r.name)
    faults = {reading.name: reading.fault for reading in readings if reading.fault}
    if held:
        found = {reading.name: (reading.bytes, reading.xxh128) for reading in readings}
        faults = differences(held, found) | faults
    rejected = [entry for reading in readings for entry in reading.rejected]
    samples = sum(row["samples"] for row in rows)
    checks = _count_checks(dataset, samples, rejected)
    _review(rows, readings)

    if ranks.is_rank_zero and not faults and all(check["passed"] for check in checks):
        listed = [{key: getattr(reading, key) for key in _IN_MANIFEST} for reading in readings]
        record = {"source": dataset.source, "samples": samples, "fingerprint": digest_of(listed)}
        write_record(manifest, "existing-shards", record | {"shards": listed})
    accept = f" If the change is intended, delete {manifest}." if held else ""
    return Outcome(
        shards=len(readings),
        ranks=rows,
        damaged=[f"{shards.get(name, name)}: {fault}" for name, fault in sorted(faults.items())],
        checks=checks,
        fix=f"Restore what is named from a copy.{accept}",
        rejected=[entry.as_record() for entry in rejected],
    )
