"""The records of a study as DataFrames."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from everyrank.data.shards.manifest import MANIFEST
from everyrank.report.activity import history_so_far
from everyrank.report.comparison import comparisons_of
from everyrank.report.findings import all_findings
from everyrank.report.study_results import StudyResults
from everyrank.report.summary import scaling, summary_rows
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run
from everyrank.utils.findings import needs_attention
from everyrank.utils.storage import Record, read_record

# The columns that each table has even when it is empty. Tasks and sweeps add more.
COLUMNS = {
    "datasets": "dataset split shards samples fingerprint bytes dropped",
    "rejected": "dataset file reason",
    "audit": "dataset rank shards batches samples",
    "runs": "experiment run status path task world_size strategy tensor_parallel device precision "
    "seed steps resumed_from_step train_loss test_loss test_accuracy samples_per_s parameters "
    "trainable_parameters weights_sha256 variant steps_done fold positive_class restarts",
    "steps": "experiment run step epoch loss grad_norm lr",
    "evaluations": "experiment run step epoch",
    "ledger": "experiment run dataset epoch complete expected used missing repeated misplaced",
    "ranks": "experiment run rank epoch samples loss compute_s wait_s peak_memory_mb",
    "parameters": "experiment run rank name global_shape local_shape placement",
    "checks": "subject check passed applies value limit detail",
    "findings": "subject code level message allowed",
    "summary": "experiment metric n mean std ci_low ci_high",
    "comparison": "experiment variant metric n mean std difference ci_low ci_high p_value "
    "selected selected_on baseline pairs p_uncorrected note paired_by",
}
_SETTINGS_SHOWN = ("task", "strategy", "tensor_parallel", "device", "seed")
_HELD_OUT = ("validation_", "test_", "ema_")
Rows = dict[str, list[Record]]


def _add_dataset(rows: Rows, results: StudyResults, name: str) -> None:
    folder, named = results.state.data(name), {"dataset": name}
    stored, audit = results.datasets.get(name, {}), results.audits.get(name, {})
    manifests = {
        split: read_record(folder / split / MANIFEST, "manifest")
        for split in stored.get("splits", ())
        if (folder / split / MANIFEST).exists()
    }
    if audit and not stored and (folder / MANIFEST).exists():
        manifests["all"] = read_record(folder / MANIFEST, "existing-shards")
    for split, manifest in manifests.items():
        size = sum(shard["bytes"] for shard in manifest["shards"])
        counts = {"shards": len(manifest["shards"]), "samples": manifest["samples"], "bytes": size}
        counts["dropped"] = stored.get("dropped", 0) if split in ("train", "all") else 0
        rows["datasets"].append(
            named | counts | {"split": split, "fingerprint": manifest["fingerprint"]}
        )
    for fold, own in enumerate(stored.get("folds", ()), 1):
        rows["datasets"] += [
            named
            | {"split": split, "samples": count, "fingerprint": own["fingerprint"], "fold": fold}
            for split, count in own["splits"].items()
        ]
    rows["rejected"] += [named | entry for r in (stored, audit) for entry in r.get("rejected", ())]
    rows["audit"] += [named | entry for entry in audit.get("ranks", ())]


def plain(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _add_unfinished(rows: Rows, results: StudyResults, run: Run) -> int | None:
    """Add the steps and evaluations so far, and return the last step."""
    if (digest := results.resume_digests.get(run.label)) is None:
        return None
    history = history_so_far(RunFolder(run.folder), digest)
    steps, activity = history["steps"], results.activity(run)
    last = steps[-1]["step"] if steps else None
    if activity.state == "running" and activity.progress:
        latest = activity.progress["latest"]
        if latest.get("step", 0) > (last or 0):
            # The evaluation among these numbers is of an earlier step.
            steps.append({k: v for k, v in latest.items() if not k.startswith(_HELD_OUT)})
            last = latest["step"]
    for table, entries in history.items():
        rows[table] += [{"experiment": run.experiment, "run": run.name} | row for row in entries]
    return last


def _add_run(rows: Rows, results: StudyResults, run: Run) -> None:
    named, settings = {"experiment": run.experiment, "run": run.name}, run.settings
    row = named | {"variant": run.variant} | {k: plain(value) for k, value in run.swept.items()}
    row |= {"status": results.status(run), "path": str(run.folder)}
    row |= settings.model_dump(include=set(_SETTINGS_SHOWN))
    row |= {"fold": settings.fold} | {f"test_{name}": None for name in settings.metrics}
    rows["runs"].append(row)
    if diverged := results.diverged.get(run.label):
        row["steps_done"] = diverged["metrics"]["steps"]
        return
    if (result := results.runs.get(run.label)) is None:
        row["steps_done"] = _add_unfinished(rows, results, run)
        return
    row["steps_done"] = result["metrics"]["steps"]
    row |= {
        key: result[key] for key in ("world_size", "nodes", "resumed_from_step", "weights_sha256")
    }
    row |= {key: result["settings"][key] for key in _SETTINGS_SHOWN}  # A kept run's may differ.
    row["shared_gpus"] = result.get("shared_gpus", False)
    row["kept"] = "; ".join(c for use in result.get("kept", []) for c in use["changes"]) or None
    row["restarts"] = len(result.get("restarts", ()))
    row["positive_class"] = result.get("positive_class")
    row |= {"precision": result["environment"]["precision"]} | result["metrics"]
    rows["steps"] += [named | s for s in read_record(run.folder / "steps.json", "steps")["steps"]]
    for evaluation in result["evaluations"]:
        numbers = {
            key: value
            for key, value in evaluation.items()
            if not (isinstance(value, list) or key.endswith("_has_predictions"))
        }
        rows["evaluations"].append(named | numbers)
    for epoch in result.get("ledger", ()):
        each = epoch.get("datasets") or {settings.dataset_names[0]: epoch}
        when = {key: epoch[key] for key in ("epoch", "complete")}
        rows["ledger"] += [named | {"dataset": name} | when | own for name, own in each.items()]
    records = [read_record(path, "rank") for path in run.folder.glob("rank*.json")]
    for record in sorted(records, key=lambda record: record["rank"]):
        for work in record["epochs"]:
            loss = work.pop("loss_sum") / work["count"] if work["count"] else None
            rows["ranks"].append(named | work | {"loss": loss})
        for parameter in record["parameters"]:
            shapes = {key: plain(value) for key, value in parameter.items()}
            rows["parameters"].append(named | {"rank": record["rank"]} | shapes)


def _frame(rows: list[Record], first: list[str]) -> pd.DataFrame:
    columns = list(dict.fromkeys([*first, *(key for row in rows for key in row)]))
    frame = pd.DataFrame(rows, columns=columns)
    for column in frame.columns[frame.isna().any() & frame.notna().any()]:
        # A gap would otherwise turn a column of counts into floats.
        if all(type(row[column]) is int for row in rows if row.get(column) is not None):
            frame[column] = frame[column].astype("Int64")
    return frame


def build_tables(results: StudyResults) -> dict[str, pd.DataFrame]:
    rows: Rows = defaultdict(list)
    for name in results.study.datasets:
        _add_dataset(rows, results, name)
    for run in results.study.runs:
        _add_run(rows, results, run)
    speeds = scaling(results)
    rows["runs"] = [
        row | speeds.get(f"{row['experiment']}/{row['run']}", {}) for row in rows["runs"]
    ]
    rows["checks"] = results.checks()
    rows["summary"] = [{k: plain(v) for k, v in row.items()} for row in summary_rows(results)]
    comparisons = comparisons_of(results)
    rows["comparison"] = [row for found in comparisons.values() for row in found.rows]
    findings = all_findings(results, comparisons)
    rows["findings"] = [{"subject": subject, **finding} for subject, finding in findings]
    warnings: dict[str, list[str]] = defaultdict(list)
    for subject, finding in findings:
        warnings[subject] += [finding["message"]] * needs_attention(finding)
    for run, row in zip(results.study.runs, rows["runs"], strict=True):
        row["warnings"] = " ".join(warnings[run.label]) or None
    columns = {table: names.split() for table, names in COLUMNS.items()}
    swept = [key for run in results.study.runs for key in run.swept if key not in ("seed", "fold")]
    has_variants = any(run.variant is not None for run in results.study.runs)
    columns["summary"][1:1] = ["variant", *swept] if has_variants else swept
    return {table: _frame(rows[table], first) for table, first in columns.items()}
