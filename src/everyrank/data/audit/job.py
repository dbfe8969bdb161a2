"""Reads a whole dataset through DataLoaders on several ranks, and counts every sample."""

import time
from pathlib import Path

from everyrank.core.ranks import Ranks
from everyrank.data.audit.existing import audit_existing
from everyrank.data.audit.shards import audit_shards
from everyrank.data.sources.settings import DatasetKind
from everyrank.utils.checks import check_result
from everyrank.utils.errors import bullets
from everyrank.utils.findings import collecting
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record

# A rank with no shard waits for as long as the others take to read terabytes.
_LONGEST_WAIT_S = 7 * 24 * 3600


def audit_dataset(dataset: DatasetKind, folder: Path) -> tuple[Record, str] | None:
    """Run this rank's part. Rank 0 returns the record, and any faults with their fix."""
    name, ranks = folder.name, Ranks(stall_timeout=_LONGEST_WAIT_S)
    read = audit_existing if dataset.is_read_in_place else audit_shards
    started = time.perf_counter()
    with collecting(name, dataset.allow, shown=ranks.is_rank_zero) as findings:
        outcome = read(dataset, folder, ranks)
    seconds = time.perf_counter() - started
    if not ranks.is_rank_zero:
        return None

    totals = {key: sum(row[key] for row in outcome.ranks) for key in ("batches", "samples")}
    for row in outcome.ranks:
        counts = ", ".join(f"{row[key]:,} {key}" for key in ("shards", "batches", "samples"))
        echo(f"{name}: rank {row['rank']}: {counts}")
    echo(
        f"{name}: in total: {outcome.shards:,} shards, {totals['batches']:,} batches, "
        f"{totals['samples']:,} samples"
    )
    whole = "; ".join(outcome.damaged) or f"all {outcome.shards:,} shards are whole"
    checks = [check_result("shards_intact", len(outcome.damaged), 0, whole), *outcome.checks]
    record = {
        "seconds": seconds,
        "ranks": outcome.ranks,
        "checks": checks,
        "findings": findings,
        "rejected": outcome.rejected,
    }
    faults = outcome.damaged + [c["detail"] for c in outcome.checks if not c["passed"]]
    return record, f"{bullets(faults)}\n{outcome.fix}" if faults else ""
