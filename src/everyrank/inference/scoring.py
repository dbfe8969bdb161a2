"""A finished run's metrics on other data: `everyrank evaluate`, and the job of `also_test_on`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from everyrank.core.ranks import Ranks
from everyrank.data.mixtures import dataset_folders
from everyrank.data.shards.codec import GROUP, KEY, ORDER, STRATUM, Sample, content_hash
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.new_data import NewData
from everyrank.data.sources.settings import SPLITS
from everyrank.inference import setup
from everyrank.inference.stored import StoredRun, opened
from everyrank.study.run_folder import ALSO_TESTED, OTHER_WEIGHTS, RunFolder
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState, split_to_test_on
from everyrank.tasks.settings import WEIGHTS
from everyrank.train import scorers
from everyrank.train.epochs import chosen_samples
from everyrank.train.evaluation import evaluate as evaluate_split
from everyrank.train.history import numbers_of
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings import collecting
from everyrank.utils.progress import echo, warn
from everyrank.utils.settings import expand_path
from everyrank.utils.storage import Record, write_record

_NOT_INPUTS = {KEY, GROUP, ORDER, STRATUM, "source", "label"}


def evaluate(
    run_dir: Path, source: str, changes: Record, split: str | None = None, device: str | None = None
) -> Record:
    source = setup.from_here(source)
    with opened(run_dir) as run:
        dataset = setup.dataset_like(run, source, changes)
        chosen = setup.device_for(run, device)
        trained = _trained_on(run)
        with ExitStack() as stack:
            data = stack.enter_context(setup.new_data(run, dataset, True, split, None))
            if split is None and _is_the_runs_source(run, source, trained, data):
                split = next(name for name in SPLITS[::-1] if name in run.dataset["splits"])
                data = stack.enter_context(setup.new_data(run, dataset, True, split, None))
            overlap, warnings = _overlap(trained, data.samples, None)
            train_module, ranks = setup.train_module_of(run, chosen), Ranks(chosen.type)
            scores = evaluate_split(train_module, data.samples, ranks, with_intervals=True)
            scorers.report_undefined(scores)
            for warning in warnings:
                warn(warning)
            return numbers_of(scores) | overlap


def _input_hashes(split: ShardDataset, most: int | None) -> list[int]:
    """Hash each sample by what the model reads, whatever its file's name or its label."""

    def hash_of(sample: Sample) -> int:
        fields = {name: sample[name] for name in sorted(sample.keys() - _NOT_INPUTS)}
        return content_hash(fields or {"label": sample.get("label")})

    return [hash_of(split[position]) for position in chosen_samples(split, most).tolist()]


def _trained_on(run: StoredRun) -> set[int] | None:
    """None if the run's shards are gone."""
    if (shards := RunFolder(run.folder).shards_of(run.result)) is None:
        return None
    folders, most = dataset_folders(shards, run.settings.dataset).values(), run.settings.max_samples
    return {
        found for folder in folders for found in _input_hashes(ShardDataset(folder / "train"), most)
    }


def _is_the_runs_source(
    run: StoredRun, source: str, trained: set[int] | None, data: NewData
) -> bool:
    if trained is None:
        own = run.dataset["settings"]["source"]
        return own == source or expand_path(own).resolve() == expand_path(source).resolve()
    if run.settings.is_mixture:
        hashes = _input_hashes(data.samples, None)
        sources = [settings["source"] for settings in run.dataset["datasets"].values()]
        return source in map(setup.from_here, sources) and not trained.isdisjoint(hashes)
    has_as_many = len(data.samples) == sum(run.dataset["splits"].values())
    return has_as_many and trained <= set(_input_hashes(data.samples, None))


def _overlap(
    trained: set[int] | None, samples: ShardDataset, most: int | None
) -> tuple[Record, list[str]]:
    """Return how many of the scored samples the run has trained on, and a warning of any."""
    if trained is None:
        return {}, ["the run's shards are gone, so its training samples cannot be recognised."]
    hashes = _input_hashes(samples, most)
    count = sum(found in trained for found in hashes)
    warning = (
        f"{count:,} of the {len(hashes):,} samples were trained on, which flatters the scores."
    )
    return {"trained_on": count}, [warning] if count else []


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
                record = _score(study, run, name) | {"findings": findings}
            record["digest"] = state.further_test_digest(run, name)
            write_record(run.folder / ALSO_TESTED / f"{name}.json", "follow-up", record)
            shown = (f"{k} {v:.4f}" for k, v in record["metrics"].items() if type(v) is float)
            echo(f"{run.label}: {', '.join(shown)}")


def _score(study: Study, run: Run, name: str) -> Record:
    dataset = study.datasets[name]
    scored, most = Record(), run.settings.max_test_samples
    with opened(run.folder) as stored:
        device = setup.device_for(stored, None)
        split = split_to_test_on(dataset)
        with setup.new_data(stored, dataset, True, split, stored.folder) as data:
            for kept in ("", *OTHER_WEIGHTS):
                if (weights := stored.folder / kept / WEIGHTS).exists():
                    train_module = setup.train_module_of(replace(stored, weights=weights), device)
                    scores = evaluate_split(
                        train_module,
                        data.samples,
                        Ranks(device.type),
                        most,
                        with_intervals=not kept,
                    )
                    prefix = f"{kept}_test_{name}" if kept else f"test_{name}"
                    scored |= {f"{prefix}_{key}": value for key, value in scores.items()}
            overlap, warnings = _overlap(_trained_on(stored), data.samples, most)
            metrics = numbers_of(scored) | {f"test_{name}_{key}": n for key, n in overlap.items()}
            scorers.report_undefined(scored)
            return {"metrics": metrics, "tally": data.tally, "warnings": warnings}
