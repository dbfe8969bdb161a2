"""A finished run's metrics on other data: `everyrank evaluate`, and the job of `also_test_on`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from everyrank.core.ranks import Ranks
from everyrank.data.sources.duplicates import occur_in
from everyrank.data.sources.new_data import NewData
from everyrank.data.sources.settings import SPLITS
from everyrank.inference import setup
from everyrank.study.run_folder import ALSO_TESTED, OTHER_WEIGHTS, RunFolder, has_diverged
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState, split_to_test_on
from everyrank.tasks.settings import WEIGHTS
from everyrank.train import baselines, leaks, scorers
from everyrank.train.evaluation import evaluate as evaluate_split
from everyrank.train.history import numbers_of
from everyrank.train.splits import open_splits
from everyrank.train.stored import StoredRun, opened
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings import collecting
from everyrank.utils.metrics import with_prefix
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, write_record


def evaluate(
    run_dir: Path, source: str, changes: Record, split: str | None = None, device: str | None = None
) -> Record:
    source = setup.from_here(source)
    with opened(run_dir) as run, ExitStack() as stack:
        dataset, trained = setup.dataset_like(run, source, changes), leaks.read(run.folder)
        data = stack.enter_context(setup.new_data(run, dataset, True, split, None))
        if split is None and _is_the_runs_source(run, source, trained, data):
            split = next(name for name in SPLITS[::-1] if name in run.dataset["splits"])
            data = stack.enter_context(setup.new_data(run, dataset, True, split, None))
        seen = {} if split == "train" else leaks.seen_in("scored", data.samples, trained)
        scores = _scores(run, data, seen, setup.device_for(run, device), None, "")
        baselines.review(scores, "", run.settings.metrics)
        return scores


def _is_the_runs_source(
    run: StoredRun, source: str, trained: list[leaks.Trained], data: NewData
) -> bool:
    """By its place, or by its content if it has moved."""
    datasets = run.dataset.get("datasets", {"": run.dataset["settings"]}).values()
    if source in (setup.from_here(settings["source"]) for settings in datasets):
        return len(data.samples) > run.dataset["splits"].get("test", 0) or run.settings.is_mixture
    hashes, size = leaks.hashes_of(data.samples), sum(run.dataset["splits"].values())
    if not (trained and hashes) or len(hashes) != size + run.dataset.get("dropped", 0):
        return False
    return bool(occur_in(trained[0].hashes.contents, hashes.contents).all())


def _scores(
    run: StoredRun,
    data: NewData,
    seen: leaks.Seen,
    device: torch.device,
    most: int | None,
    prefix: str,
) -> Record:
    """Where samples are left out, the scores on all of them follow, as others would report them."""
    train_module, ranks = setup.train_module_of(run, device), Ranks(device.type)
    shards = RunFolder(run.folder).shards_of(run.result)
    train = open_splits(train_module.task, shards)["train"] if shards else None
    scores = evaluate_split(train_module, data.samples, ranks, most, True, None, seen, train)
    scores["trained_on"] = sum(int(mask.sum()) for mask in seen.values())
    scores = with_prefix(scores, prefix)
    if seen:
        whole = evaluate_split(train_module, data.samples, ranks, most)
        scores |= with_prefix(numbers_of(whole), f"whole_{prefix}")
    scorers.report_undefined(scores)
    return numbers_of(scores)


def also_test(study: Study, run: Run, only: str | None = None) -> None:
    """Score the final weights, and those in `best/` and `ema/`, where no current record stands."""
    state = StudyState(study)
    if not run.settings.also_test_on:
        raise StudyError(f"{run.label} has no also_test_on. Add it, or use everyrank evaluate.")
    if state.result(run) is None:
        raise DataError(f"{run.folder}: has no result for the study as it stands. Train it first.")
    for name in run.settings.also_test_on:
        if only in (None, name) and state.further_test(run, name) is None:
            with collecting(name, run.settings.allow) as findings:
                scores = (
                    {"metrics": {}} if has_diverged(state.result(run)) else _score(study, run, name)
                )
                record: Record = scores | {"findings": findings}
            record["digest"] = state.further_test_digest(run, name)
            write_record(run.folder / ALSO_TESTED / f"{name}.json", "follow-up", record)
            shown = (f"{k} {v:.4f}" for k, v in record["metrics"].items() if type(v) is float)
            echo(f"{run.label}: {', '.join(shown)}")


def _score(study: Study, run: Run, name: str) -> Record:
    dataset = study.datasets[name]
    most, prefix = run.settings.max_test_samples, f"test_{name}_"
    with (
        opened(run.folder) as stored,
        setup.new_data(stored, dataset, True, split_to_test_on(dataset), stored.folder) as data,
    ):
        device = setup.device_for(stored, None)
        seen = leaks.seen_in(name, data.samples, leaks.read(stored.folder))
        metrics = _scores(stored, data, seen, device, most, prefix)
        for kept in OTHER_WEIGHTS:
            if (weights := stored.folder / kept / WEIGHTS).exists():
                train_module = setup.train_module_of(replace(stored, weights=weights), device)
                ranks = Ranks(device.type)
                scores = evaluate_split(train_module, data.samples, ranks, most, seen=seen)
                metrics |= with_prefix(numbers_of(scores), f"{kept}_{prefix}")
        baselines.review(metrics, prefix, run.settings.metrics)
        return {"metrics": metrics, "tally": data.tally}
