"""The numbers of a finished run: its row of the `runs` table."""

import math
from functools import partial
from pathlib import Path

from everyrank.data.mixtures import Split, parts_of
from everyrank.study.run_folder import TEST_PREDICTIONS
from everyrank.tasks.specialized import length_unit
from everyrank.train import baselines
from everyrank.train.best_model import AVERAGED
from everyrank.train.evaluation import HAS_PREDICTIONS, evaluate, samples_to_score
from everyrank.train.history import numbers_of
from everyrank.train.loop import Loop
from everyrank.utils.metrics import with_prefix
from everyrank.utils.storage import Record


def metrics_of(loop: Loop, final: Record) -> Record:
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
    for first in (evaluation for evaluation in history.evaluations[:1] if not evaluation["step"]):
        metrics |= {f"initial_{k}": v for k, v in first.items() if k not in ("step", "epoch")}
    return metrics | final | {f"best_{key}": value for key, value in (history.best or {}).items()}


def final_scores(loop: Loop, folder: Path, is_published: bool) -> Record:
    """Every rank has to call this. Return the leading weights' scores, with their baselines.

    A task with predictions is evaluated once more, so that no checkpoint has to carry them.
    """
    strategy, ranks, train = loop.strategy, loop.strategy.ranks, loop.sampler.split
    most, task = strategy.settings.max_test_samples, strategy.train_module.task
    last = loop.history.last_evaluation or {}
    scores = {key: value for key, value in last.items() if key not in ("step", "epoch")}
    if loop.leads_with_best:
        scores |= {k: v for k, v in loop.scores().items() if not k.startswith(AVERAGED)}

    def baselines_of(name: str, split: Split) -> Record:
        seen, results = loop.seen[name], {k.removeprefix(f"{name}_"): v for k, v in scores.items()}
        samples = [(p, samples_to_score(p, most, seen.get(n))) for n, p in parts_of(split).items()]
        return baselines.scores(task, train, samples, None, results)

    with strategy.eval_mode() as train_module:
        for name, split in loop.held_out.items():
            seen, is_test = loop.seen[name], name == "test"
            if f"{name}_{HAS_PREDICTIONS}" in scores:
                file = folder / TEST_PREDICTIONS if is_test else None
                found = evaluate(train_module, split, ranks, most, is_test, file, seen, train)
            else:
                found = ranks.on_rank_zero(partial(baselines_of, name, split))
            if seen:
                found["trained_on"] = sum(int(mask.sum()) for mask in seen.values())
            scores |= with_prefix(found, f"{name}_")
            if seen and is_test and is_published:  # Others report their scores on all of it.
                whole = numbers_of(evaluate(train_module, split, ranks, most))
                scores |= with_prefix(whole, "whole_test_")
    return scores
