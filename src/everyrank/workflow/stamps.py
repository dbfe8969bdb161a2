"""Rules declare only stamps, since Snakemake deletes outputs. Records say which stamps are true."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from everyrank.data.shards.manifest import DATASET
from everyrank.data.sources.parts import Part
from everyrank.report.study_results import StudyResults
from everyrank.study.run_folder import ALSO_TESTED
from everyrank.study.state import FOLLOW_UP, StudyState
from everyrank.study.tokenizing import current_record, token_jobs
from everyrank.utils.storage import record_if_any


class Stamp(NamedTuple):
    path: Path
    record: Path | None
    """The current record that it stands for, or None if the job has to run."""


def stamps_of(state: StudyState) -> Iterator[Stamp]:
    study, layout = state.study, state.study.layout
    for name in study.datasets:
        shards = layout.data(name) / DATASET if state.dataset(name) else None
        yield Stamp(layout.stamp("download", name), shards)
        yield Stamp(layout.stamp("shard", name), shards)
        for path in layout.stamp("parts", name, "any").parent.glob("*.done"):
            part = Part.parse(path.stem).folder(layout.data(name), state.digests.dataset(name))
            yield Stamp(path, shards or (part if part.exists() else None))
        audit = state.audit(name)
        passed = audit and all(check["passed"] for check in audit["checks"])
        yield Stamp(layout.stamp("audit", name), layout.audit(name) if passed else None)
    for key, tokens in token_jobs(study).items():
        record = tokens.record(study) if current_record(state, tokens) else None
        if record is None and all(map(state.result, tokens.runs)):  # No run needs them.
            record = tokens.runs[0].folder / "result.json"
        yield Stamp(layout.stamp("tokenize", *key), record)
    for run in study.runs:
        result = run.folder / "result.json" if state.result(run) else None
        yield Stamp(layout.stamp("train", run.experiment, run.name), result)
        for name, job in run.settings.follow_ups().items():
            record = run.folder / job.folder / FOLLOW_UP if state.follow_up(run, name) else None
            yield Stamp(layout.stamp(name, run.experiment, run.name), record)
        if names := run.settings.also_test_on:
            record = None
            if all(state.further_test(run, name) for name in names):
                records = (run.folder / ALSO_TESTED / f"{name}.json" for name in names)
                record = max(records, key=lambda path: path.stat().st_mtime_ns)
            yield Stamp(layout.stamp("also_test", run.experiment, run.name), record)


def restore(stamp: Stamp) -> None:
    """Give a current record its stamp back, as after a failed rerun or a kill just at the end."""
    if stamp.record and not stamp.path.exists():
        stamp.path.parent.mkdir(parents=True, exist_ok=True)
        stamp.path.touch()
        written = stamp.record.stat().st_mtime_ns
        os.utime(stamp.path, ns=(written, written))


def outdated_conclusions(results: StudyResults) -> list[Path]:
    """Return the report if it shows other records, and the gate's stamp if the gate would fail."""
    layout = results.study.layout
    shown = record_if_any(layout.report_record, "report")
    outdated = [] if shown and shown["digest"] == results.digest else [layout.report]
    return outdated + ([layout.stamp("verify")] if results.faults() else [])
