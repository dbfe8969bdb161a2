"""Reads a whole dataset through DataLoaders on several ranks, and counts every sample."""

import time

from everyrank.audit.existing import audit_existing
from everyrank.audit.own import audit_own
from everyrank.errors import ShardError, bullets
from everyrank.parallel.ranks import Ranks
from everyrank.progress import say, warn
from everyrank.storage import Record, write_record
from everyrank.study.digests import Digests
from everyrank.study.schema import Study
from everyrank.verdicts import verdict

# A rank with no shard waits for as long as the others take to read terabytes.
_LONGEST_WAIT_S = 7 * 24 * 3600


def audit(study: Study, name: str) -> Record | None:
    """Run this rank's part. The leader stores and returns the record, or raises on any fault."""
    dataset, ranks = study.dataset(name), Ranks(stall_timeout=_LONGEST_WAIT_S)
    read = audit_existing if dataset.is_read_in_place else audit_own
    started = time.perf_counter()
    findings = read(dataset, study.layout.data(name), ranks)
    seconds = time.perf_counter() - started
    if not ranks.leads:
        return None

    totals = {key: sum(row[key] for row in findings.ranks) for key in ("batches", "samples")}
    for row in findings.ranks:
        counts = ", ".join(f"{row[key]:,} {key}" for key in ("shards", "batches", "samples"))
        say(f"{name}: rank {row['rank']}: {counts}")
    say(
        f"{name}: in total: {findings.shards:,} shards, {totals['batches']:,} batches, "
        f"{totals['samples']:,} samples"
    )
    for warning in findings.warnings:
        warn(f"{name}: {warning}")
    whole = "; ".join(findings.damaged) or f"all {findings.shards:,} shards are whole"
    checks = [verdict("shards_intact", len(findings.damaged), 0, whole), *findings.checks]
    record = {
        "digest": Digests(study).audit(name),
        "seconds": seconds,
        "ranks": findings.ranks,
        "checks": checks,
        "warnings": findings.warnings,
        "rejected": findings.rejected,
    }
    write_record(study.layout.audit(name), "audit", record)
    faults = findings.damaged + [c["detail"] for c in findings.checks if not c["passed"]]
    if faults:
        raise ShardError(f"the audit of {name} failed:{bullets(faults)}\n{findings.fix}")
    return record
