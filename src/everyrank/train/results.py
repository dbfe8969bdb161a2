"""Writes a finished run: the weights, `result.json`, the steps and one record for each rank."""

import os
import time
from contextlib import nullcontext
from pathlib import Path

from everyrank.data.shards.manifest import DATASET
from everyrank.strategies.base import Named
from everyrank.strategies.tensor_files import spilled
from everyrank.study.run_folder import TEST_PREDICTIONS
from everyrank.tasks.settings import WEIGHTS
from everyrank.tasks.specialized import length_unit
from everyrank.train import leaks, review, scores
from everyrank.train.checkpoint.files import writing
from everyrank.train.checks.final import exactly_once, ranks_agree
from everyrank.train.history import History, numbers_of
from everyrank.train.loop import Loop
from everyrank.train.rank_stats import by_rank, peak_memory_mb
from everyrank.utils.errors import Diverged
from everyrank.utils.findings import collected
from everyrank.utils.findings.running import DIVERGED
from everyrank.utils.progress import echo
from everyrank.utils.storage import (
    Record,
    flush_to_disk,
    make_ready,
    read_record,
    remove_folder,
    scratch_folder,
    sha256_of,
    write_record,
)

_FRESH = ".partial"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _move_in(fresh: Path, folder: Path, patterns: tuple[str, ...]) -> None:
    """Swap the old run's files for the new. `result.json` leaves first and comes last."""
    make_ready(fresh)
    names = ("result.json", "rank*.json", "best", "ema", TEST_PREDICTIONS, *patterns)
    replaced = [folder / path.name for path in fresh.iterdir() if path.is_dir()]
    for stale in (*(path for name in names for path in folder.glob(name)), *replaced):
        if stale.is_dir():
            remove_folder(stale)
        else:
            stale.unlink(missing_ok=True)
    for path in sorted(fresh.iterdir(), key=lambda path: path.name == "result.json"):
        path.replace(folder / path.name)
    flush_to_disk(folder)


def _write_ranks(fresh: Path, history: History, held: list[tuple[list[Record], float]]) -> None:
    """`held` has each rank's parameters, and its peak of memory over the whole job."""
    work = by_rank(history.work)
    # A run that resumed on fewer ranks also has the work of those that are gone.
    for rank in {*range(len(held)), *work}:
        parameters, peak = held[rank] if rank < len(held) else ([], 0.0)
        epochs = work.get(rank, [])
        for last in epochs[-1:]:
            last["peak_memory_mb"] = max(last["peak_memory_mb"], peak)
        record = {"rank": rank, "epochs": epochs, "parameters": parameters}
        write_record(fresh / f"rank{rank}.json", "rank", record)


def _export(loop: Loop, named: Named, folder: Path) -> None:
    """Every rank has to call this. Sharded weights pass through a file, never all in memory."""
    strategy, spill = loop.strategy, folder / ".weights"
    with strategy.ranks.watchdog.patient(), writing(folder):
        if strategy.ranks.is_rank_zero:
            folder.mkdir(exist_ok=True)
        if strategy.shards_weights and strategy.ranks.is_rank_zero:
            weights = spilled(strategy.gathered(named), spill)
        else:
            weights = strategy.snapshot(strategy.gathered(named))

    def write() -> None:
        task = strategy.train_module.task
        with writing(folder):
            task.export(weights, folder)
        weights.clear()
        spill.unlink(missing_ok=True)

    strategy.ranks.on_rank_zero(write)


def _placement(loop: Loop) -> Record:
    ranks, sizes = loop.strategy.ranks, loop.history.world_sizes
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
    return {
        "world_size": sizes[-1],
        "world_sizes": sorted(set(sizes)),
        "nodes": int(os.environ.get("GROUP_WORLD_SIZE", ranks.size // local_ranks)),
        "shared_cores": local_ranks * loop.strategy.settings.threads > _cores(),
        "shared_gpus": ranks.share_a_gpu,
    }


def publish(
    loop: Loop, folder: Path, facts: Record, dataset: Record, trained: list[leaks.Trained]
) -> Record:
    """Check and store a run. Every rank has to call this."""
    strategy, history = loop.strategy, loop.history
    ranks, task = strategy.ranks, strategy.train_module.task
    last = loop.sampler.step(history.step)
    epochs = list(history.epochs)
    if not last.ends_epoch:
        epochs.append(loop.close_epoch(last))
    replicas = ranks_agree(strategy, loop.buffers())
    checks = [exactly_once(epochs, length_unit(task)), replicas, *loop.checks.check_results()]
    with writing(folder), scratch_folder(folder / _FRESH) if ranks.is_rank_zero else nullcontext():
        leading = loop.best_weights.items() if loop.leads_with_best else strategy.weights()
        _export(loop, leading, folder / _FRESH)
        ranks.on_rank_zero(lambda: leaks.write(trained, folder / _FRESH))
        if history.best:
            _export(loop, loop.best_weights.items(), folder / _FRESH / "best")
        if loop.ema:
            with loop.averaged():
                _export(loop, strategy.weights(), folder / _FRESH / "ema")
        held = ranks.all_gather_object(
            (strategy.describe_parameters(), peak_memory_mb(ranks.device))
        )
        if loop.leads_with_best:
            strategy.assign_weights(loop.best_weights)
        final = scores.final_scores(loop, folder / _FRESH, dataset.get("has_own_split", False))
        found = {"checks": checks, **facts, "kept": history.kept, "ledger": epochs}
        found["restarts"] = history.restarts
        if mixture := loop.sampler.mixture:
            found["mixture"] = mixture.drawn(history.step)
        return ranks.on_rank_zero(lambda: _store(loop, folder, found, held, dataset, final))


def publish_diverged(loop: Loop, folder: Path, origin: Record, error: Diverged) -> Record:
    DIVERGED.report(f"{str(error).partition('. ')[0]}, so this trial cannot win.")
    history = loop.history
    result = {"status": "diverged", "time": time.time(), "weights_sha256": None, "files": {}}
    result |= {"metrics": {"steps": history.step}, "checks": [], "findings": collected()}
    result |= origin | _placement(loop) | {"evaluations": history.all_evaluations()}
    with scratch_folder(folder / _FRESH) as fresh:
        write_record(fresh / "steps.json", "steps", {"steps": history.steps})
        write_record(fresh / "result.json", "result", result)
        _move_in(fresh, folder, (WEIGHTS, *loop.strategy.settings.run_files))
    return read_record(folder / "result.json", "result")


def _store(
    loop: Loop,
    folder: Path,
    found: Record,
    held: list[tuple[list[Record], float]],
    dataset: Record,
    final: Record,
) -> Record:
    history, task, fresh = loop.history, loop.strategy.train_module.task, folder / _FRESH
    exported = sorted(path for path in fresh.rglob("*") if path.is_file())
    files = {path.relative_to(fresh).as_posix(): sha256_of(path) for path in exported}
    files.pop(TEST_PREDICTIONS, None)  # Saving it from a spreadsheet is no reason to train again.
    _write_ranks(fresh, history, held)
    write_record(fresh / "steps.json", "steps", {"steps": history.steps})
    write_record(fresh / DATASET, "dataset", dataset)
    metrics = scores.metrics_of(loop, final)
    result = {
        "status": "finished",
        "time": time.time(),
        "output_dir": str(folder.absolute()),
        "weights_sha256": files[WEIGHTS],
        "files": files,
        **_placement(loop),
        "metrics": numbers_of(metrics),
        **review.after_training(loop, metrics),
        **found,
        "positive_class": task.info.get("positive"),
        "evaluations": history.all_evaluations(),
        **({"chosen_evaluation": final} if loop.leads_with_best else {}),
    }
    write_record(fresh / "result.json", "result", result)
    _move_in(fresh, folder, task.settings.run_files)
    for check in found["checks"]:
        if not check["passed"]:
            echo(f"{loop.label} failed the check {check['check']}: {check['detail']}")
    echo(f"{loop.label}: finished, weights {result['weights_sha256']}")
    return read_record(folder / "result.json", "result")
