"""The numbers of a finished run: its row of the `runs` table."""

import math
from pathlib import Path

from everyrank.study.run_folder import TEST_PREDICTIONS
from everyrank.tasks.specialized import length_unit
from everyrank.train.evaluation import HAS_PREDICTIONS, evaluate
from everyrank.train.loop import Loop
from everyrank.utils.storage import Record


def metrics_of(loop: Loop) -> Record:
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
    if length_unit(loop.strategy.train_module.task) == "tokens":
        metrics["tokens_per_s"] = sum(step["count"] for step in history.steps) / history.training_s
    if loop.strategy.settings.early_stopping:
        metrics["stopped_early"] = int(history.step < loop.sampler.steps)
    initial = [evaluation for evaluation in history.evaluations[:1] if not evaluation["step"]]
    for evaluation in (*initial, *history.evaluations[-1:]):
        prefix = "" if evaluation["step"] else "initial_"
        metrics |= {prefix + k: v for k, v in evaluation.items() if k not in ("step", "epoch")}
    return metrics | {f"best_{key}": value for key, value in (history.best or {}).items()}


def final_scores(loop: Loop, folder: Path) -> Record:
    """Every rank has to call this. Return the test metrics' intervals, and what is undefined.

    It evaluates once more, so that no checkpoint has to carry the predictions.
    """
    strategy = loop.strategy
    if f"test_{HAS_PREDICTIONS}" not in (loop.history.last_evaluation or {}):
        return {}
    with strategy.eval_mode() as train_module:
        most, file = strategy.settings.max_test_samples, folder / TEST_PREDICTIONS
        results = evaluate(train_module, loop.held_out["test"], strategy.ranks, most, True, file)
    wanted = ("_ci_low", "_ci_high", "undefined_metrics")
    return {f"test_{key}": value for key, value in results.items() if key.endswith(wanted)}
