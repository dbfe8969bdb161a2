"""Writes a finished run: the weights, `result.json`, the steps and one record for each rank."""

import math
import os
import time
from pathlib import Path

from everyrank.progress import say, warn
from everyrank.shards.manifest import DATASET
from everyrank.storage import (
    Record,
    flush_to_disk,
    make_ready,
    remove_folder,
    scratch_folder,
    sha256_of,
    write_record,
)
from everyrank.tasks.settings import WEIGHTS
from everyrank.training.checkpoints import writing
from everyrank.training.exactly_once import close_epoch, exactly_once
from everyrank.training.history import History
from everyrank.training.loop import Loop
from everyrank.training.replicas import ranks_agree
from everyrank.training.work import by_rank


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _metrics(loop: Loop) -> Record:
    history, sizes = loop.history, loop.strategy.sizes
    last_epoch = [step for step in history.steps if step["epoch"] == history.steps[-1]["epoch"]]
    loss_sum = math.fsum(step["loss"] * step["count"] for step in last_epoch)
    metrics = {
        "steps": history.step,
        "train_loss": loss_sum / sum(step["count"] for step in last_epoch),
        "samples_per_s": sum(step["rows"] for step in history.steps) / history.training_s,
        "parameters": sum(sizes.values()),
        "trainable_parameters": sum(sizes[name] for name in loop.strategy.trainable),
    }
    if loop.strategy.objective.task.unit == "tokens":
        metrics["tokens_per_s"] = sum(step["count"] for step in history.steps) / history.training_s
    for evaluation in (*history.evaluations[:1], *history.evaluations[-1:]):
        prefix = "" if evaluation["step"] else "initial_"
        metrics |= {prefix + k: v for k, v in evaluation.items() if k not in ("step", "epoch")}
    return metrics | {f"best_{key}": value for key, value in (history.best or {}).items()}


def _move_in(fresh: Path, folder: Path, patterns: tuple[str, ...]) -> None:
    """Swap the old run's files for the new. `result.json` leaves first and comes last."""
    make_ready(fresh)
    names = ("result.json", "rank*.json", "best", *patterns)
    replaced = [folder / path.name for path in fresh.iterdir() if path.is_dir()]
    for stale in (*(path for name in names for path in folder.glob(name)), *replaced):
        if stale.is_dir():
            remove_folder(stale)
        else:
            stale.unlink(missing_ok=True)
    for path in sorted(fresh.iterdir(), key=lambda path: path.name == "result.json"):
        path.replace(folder / path.name)
    flush_to_disk(folder)


def _write_ranks(fresh: Path, history: History, parameters: list[list[Record]]) -> None:
    work = by_rank(history.work)
    # A run that resumed on fewer ranks also has the work of those that are gone.
    for rank in {*range(len(parameters)), *work}:
        held = parameters[rank] if rank < len(parameters) else []
        record = {"rank": rank, "epochs": work.get(rank, []), "parameters": held}
        write_record(fresh / f"rank{rank}.json", "rank", record)


def _placement(loop: Loop) -> Record:
    ranks, sizes = loop.strategy.ranks, loop.history.world_sizes
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
    return {
        "world_size": sizes[-1],
        "world_sizes": sorted(set(sizes)),
        "nodes": ranks.size // local_ranks,
        "shared_cores": local_ranks * loop.strategy.settings.threads > _cores(),
        "shared_gpus": ranks.share_a_gpu,
    }


def publish(loop: Loop, folder: Path, facts: Record, dataset: Record) -> Record:
    """Check and store a run. Every rank has to call this."""
    strategy, history = loop.strategy, loop.history
    ranks, task = strategy.ranks, strategy.objective.task
    last = loop.timetable.step(history.step)
    epochs = list(history.epochs)
    if not last.ends_epoch:
        epochs.append(close_epoch(loop.ledger, loop.timetable, last))
    replicas = ranks_agree(strategy, loop.stepper.buffers.tracked())
    checks = [exactly_once(epochs, task.unit), replicas, *loop.checks.verdicts()]
    weights = strategy.whole_weights()
    parameters = ranks.gather(strategy.describe_parameters())

    def store() -> Record:
        warnings = task.review_result(history.evaluations)
        with writing(folder), scratch_folder(folder / ".partial") as fresh:
            task.export(weights, fresh)
            if loop.best_weights:
                (fresh / "best").mkdir()
                task.export(loop.best_weights, fresh / "best")
            _write_ranks(fresh, history, parameters)
            write_record(fresh / "steps.json", "steps", {"steps": history.steps})
            write_record(fresh / DATASET, "dataset", dataset)
            result = {
                "status": "finished",
                "time": time.time(),
                "output_dir": str(folder.absolute()),
                "weights_sha256": sha256_of(fresh / WEIGHTS),
                **_placement(loop),
                "metrics": _metrics(loop),
                "checks": checks,
                "warnings": warnings,
                **facts,
                "kept": history.kept,
                "ledger": epochs,
                "evaluations": history.all_evaluations(),
            }
            write_record(fresh / "result.json", "result", result)
            _move_in(fresh, folder, strategy.settings.run_files)
        for warning in warnings:
            warn(f"{loop.label}: {warning}")
        for check in checks:
            if not check["passed"]:
                warn(f"{loop.label} failed the check {check['check']}: {check['detail']}")
        say(f"{loop.label}: finished, weights {result['weights_sha256']}")
        return result

    return ranks.on_leader(store)
