"""Writes a finished run: the weights, `result.json`, the steps and one record for each rank."""

import math
import os
from pathlib import Path

from everyrank.checks.replicas import ranks_agree
from everyrank.progress import say, warn
from everyrank.storage import (
    Record,
    flush_to_disk,
    remove_folder,
    scratch_folder,
    sha256_of,
    write_record,
)
from everyrank.tasks.base import WEIGHTS
from everyrank.training.checkpoints import writing
from everyrank.training.loop import Loop, numbers_of


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _metrics(loop: Loop) -> Record:
    history, sizes = loop.history, loop.strategy.sizes
    last_epoch = [step for step in history.steps if step["epoch"] == history.steps[-1]["epoch"]]
    loss_sum = math.fsum(step["loss"] * step["count"] for step in last_epoch)
    metrics = {
        "steps": len(history.steps),
        "train_loss": loss_sum / sum(step["count"] for step in last_epoch),
        "samples_per_s": sum(step["rows"] for step in history.steps) / history.training_s,
        "parameters": sum(sizes.values()),
        "trainable_parameters": sum(sizes[name] for name in loop.strategy.trainable),
    }
    if loop.strategy.objective.task.unit == "tokens":
        metrics["tokens_per_s"] = sum(step["count"] for step in history.steps) / history.training_s
    for evaluation in (*history.evaluations[:1], *history.evaluations[-1:]):
        numbers, prefix = numbers_of(evaluation), "" if evaluation["step"] else "initial_"
        metrics |= {prefix + k: v for k, v in numbers.items() if k not in ("step", "epoch")}
    return metrics | {f"best_{key}": value for key, value in (history.best or {}).items()}


def _move_in(fresh: Path, folder: Path) -> None:
    """Swap the old run's files for the new. `result.json` leaves first and comes last."""
    for path in fresh.rglob("*"):
        flush_to_disk(path)
    for stale in (folder / "result.json", *folder.glob("rank*.json"), *folder.glob("adapter_*")):
        stale.unlink(missing_ok=True)
    for name in ("best", "samples", "merged"):
        remove_folder(folder / name)
    for path in sorted(fresh.iterdir(), key=lambda path: path.name == "result.json"):
        if path.is_dir():
            remove_folder(folder / path.name)
        path.replace(folder / path.name)
    flush_to_disk(folder)


def publish(loop: Loop, folder: Path, facts: Record) -> Record | None:
    """Check and store a run. Every rank has to call this; the leader returns the result."""
    strategy, history = loop.strategy, loop.history
    ranks, task = strategy.ranks, strategy.objective.task
    last = loop.timetable.step(len(history.steps))
    epochs = history.epochs + ([] if last.ends_epoch else [loop.ledger.close_epoch(last)])
    checks = [loop.ledger.verdict(epochs, task.unit), ranks_agree(strategy)]
    checks += loop.parity.verdicts()
    weights = strategy.whole_weights()
    parameters = dict(enumerate(ranks.gather(strategy.describe_parameters())))
    if not ranks.leads:
        return None

    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
    with writing(folder), scratch_folder(folder / ".partial") as fresh:
        task.export(weights, fresh)
        if loop.best_weights:
            (fresh / "best").mkdir()
            task.export(loop.best_weights, fresh / "best")
        # A run that resumed on fewer ranks also has the work of those that are gone.
        for rank in parameters.keys() | {entry["rank"] for entry in history.work}:
            work = [entry for entry in history.work if entry["rank"] == rank]
            record = {"rank": rank, "epochs": work, "parameters": parameters.get(rank, [])}
            write_record(fresh / f"rank{rank}.json", "rank", record)
        write_record(fresh / "steps.json", "steps", {"steps": history.steps})
        result = {
            "status": "finished",
            "output_dir": str(folder.absolute()),
            "weights_sha256": sha256_of(fresh / WEIGHTS),
            "world_size": ranks.size,
            "nodes": ranks.size // local_ranks,
            "shared_cores": local_ranks * strategy.settings.threads > _cores(),
            "metrics": _metrics(loop),
            "checks": checks,
            **facts,
            "ledger": epochs,
            "evaluations": history.evaluations,
        }
        write_record(fresh / "result.json", "result", result)
        _move_in(fresh, folder)
    for check in checks:
        if not check["passed"]:
            warn(f"{loop.label} failed the check {check['check']}: {check['detail']}")
    say(f"{loop.label}: finished, weights {result['weights_sha256']}")
    return result
