"""A finished run's metrics on other data: `everyrank evaluate`, and the job of `also_test_on`."""

from dataclasses import replace
from pathlib import Path

from everyrank.core.ranks import Ranks
from everyrank.data.sources.settings import SPLITS
from everyrank.inference import setup
from everyrank.inference.stored import StoredRun, opened
from everyrank.study.run_folder import ALSO_TESTED, OTHER_WEIGHTS
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState, split_to_test_on
from everyrank.tasks.settings import WEIGHTS
from everyrank.train.evaluation import evaluate as evaluate_split
from everyrank.train.history import numbers_of
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.progress import echo
from everyrank.utils.settings import expand_path
from everyrank.utils.storage import Record, write_record


def evaluate(
    run_dir: Path, source: str, changes: Record, split: str | None = None, device: str | None = None
) -> Record:
    source = setup.from_here(source)
    with opened(run_dir) as run, setup.explaining_keys():
        dataset = setup.dataset_like(run, source, changes)
        chosen = setup.device_for(run, device)
        if split is None and _is_own_source(run, source):  # Most of it has been trained on.
            split = next(name for name in SPLITS[::-1] if name in run.dataset["splits"])
        with setup.new_data(run, dataset, True, split, None) as data:
            train_module = setup.train_module_of(run, chosen)
            return numbers_of(evaluate_split(train_module, data.samples, Ranks(chosen.type)))


def _is_own_source(run: StoredRun, source: str) -> bool:
    own = run.dataset["settings"]["source"]
    return expand_path(own).resolve() == expand_path(source).resolve()


def also_test(study: Study, run: Run) -> None:
    """Score the final weights, and those in `best/` and `ema/`, where no current record stands."""
    state = StudyState(study)
    if not run.settings.also_test_on:
        raise StudyError(f"{run.label} has no also_test_on. Add it, or use everyrank evaluate.")
    if state.result(run) is None:
        raise DataError(f"{run.folder}: has no result for the study as it stands. Train it first.")
    for name in run.settings.also_test_on:
        if state.further_test(run, name) is None:
            record = _score(study, run, name)
            record["digest"] = state.further_test_digest(run, name)
            write_record(run.folder / ALSO_TESTED / f"{name}.json", "follow-up", record)
            shown = (f"{k} {v:.4f}" for k, v in record["metrics"].items() if type(v) is float)
            echo(f"{run.label}: {', '.join(shown)}")


def _score(study: Study, run: Run, name: str) -> Record:
    dataset = study.datasets[name]
    metrics: Record = {}
    with opened(run.folder) as stored:
        device = setup.device_for(stored, None)
        split = split_to_test_on(dataset)
        with setup.new_data(stored, dataset, True, split, stored.folder) as data:
            for kept in ("", *OTHER_WEIGHTS):
                if (weights := stored.folder / kept / WEIGHTS).exists():
                    train_module = setup.train_module_of(replace(stored, weights=weights), device)
                    most = run.settings.max_test_samples
                    scores = numbers_of(
                        evaluate_split(train_module, data.samples, Ranks(device.type), most)
                    )
                    prefix = f"{kept}_test_{name}" if kept else f"test_{name}"
                    metrics |= {f"{prefix}_{key}": value for key, value in scores.items()}
            return {"metrics": metrics, "tally": data.tally, "warnings": data.warnings}
