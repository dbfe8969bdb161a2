"""Checks that what a study refers to exists: sources, datasets, files and packages."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from everyrank.data.sources.registry import KINDS, kind_named
from everyrank.data.sources.settings import Bundled, DatasetKind, Store
from everyrank.data.sources.stores import check_protocols
from everyrank.study.portability import refuse_unportable
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run, Study, other_weights
from everyrank.tasks.settings import Experiment
from everyrank.utils.addresses import is_address
from everyrank.utils.compiler import compiler_version
from everyrank.utils.errors import StudyError, require, suggest
from everyrank.utils.user_code import definition_of, is_user_code
from everyrank.utils.validation import Problems

_WITHOUT_CLASSES = ("text", "prompts", "preferences", "midi", "piano_roll")


def check_references(
    study: Study, problems: Problems, will_be_made: Callable[[Path], bool]
) -> None:
    for name, dataset in study.datasets.items():
        with problems.noting(("datasets", name, "source")):
            _check_source(dataset, study.layout.root, will_be_made)
    problems.raise_any()
    in_place = {name for name, dataset in study.datasets.items() if dataset.is_read_in_place}
    check_code = cache(definition_of)
    for run in study.runs:
        at = ("experiments", run.experiment)
        with problems.in_variant(run.variant):
            with problems.noting((*at, "dataset")):
                for name in run.settings.dataset_names:
                    _check_dataset(name, run.settings, study, in_place)
                _check_mixture(run.settings, study)
            with problems.noting((*at, "fold")):
                _check_fold(run.settings, study)
            with problems.noting((*at, "best_by")):
                _check_best_by(run.settings.best_by or "")
            with problems.noting((*at, "metrics")):
                _check_metrics(run.settings.metrics)
            with problems.noting((*at, "also_test_on")):
                _check_further_tests(run.settings, study, in_place)
            with problems.noting((*at, "init_from")):
                if run.settings.init_from:
                    _check_earlier_weights(run, run.settings.init_from, study)
            for name, wanted in run.settings.uses.items():
                with problems.noting((*at, "uses", name)):
                    _check_earlier_weights(run, wanted, study)
                    _check_is_a_run(run, wanted, study)
            with problems.noting(at):
                _check_files(run.settings)
                _check_packages(run.settings)
                refuse_unportable(run.settings)
                if run.settings.compile:
                    compiler_version()
                run.settings.check()
                for reference in filter(is_user_code, run.settings.code()):
                    check_code(reference)


def _check_source(
    dataset: DatasetKind, results: Path, will_be_made: Callable[[Path], bool]
) -> None:
    origin = dataset.origin
    if not isinstance(origin, Path):
        if isinstance(origin, Bundled) and origin.package:
            require(origin.package, "quickstart", dataset.source)
        elif isinstance(origin, Store):
            check_protocols(origin.address)
    elif not (origin.exists() or will_be_made(origin)):
        names = dataset.built_in
        for kind in KINDS:
            if dataset.source in kind_named(kind).built_in:
                raise StudyError(f"{dataset.source} is not {dataset.kind}; set kind: {kind}")
        raise StudyError(
            f"{origin.absolute()} does not exist. Correct the path"
            + (f", or for a built-in source: {suggest(dataset.source, names)}" if names else "")
        )
    elif results.resolve().is_relative_to(origin.resolve()) or origin.resolve().is_relative_to(
        results.resolve() / "data"
    ):
        raise StudyError(f"{origin} and the results folder {results} overlap. Keep them apart")


def _check_dataset(name: str, settings: Experiment, study: Study, in_place: set[str]) -> None:
    if name not in study.datasets:
        raise StudyError(f"there is no dataset '{name}'; {suggest(name, study.datasets)}")
    kind = study.datasets[name].kind
    wanted = settings.dataset_kind or kind
    if kind not in (kinds := (wanted,) if isinstance(wanted, str) else wanted):
        raise StudyError(
            f"{settings.task} trains on {' or '.join(kinds)}, and {name} is {kind}. Change the "
            "dataset's kind, or write a task of your own"
        )
    if name in in_place:
        raise StudyError(
            f"{name} holds existing shards, which are only audited. To train on them, add "
            "repack: true to the dataset"
        )
    settings.check_dataset(study.datasets[name])


def _check_mixture(settings: Experiment, study: Study) -> None:
    kinds = {name: study.datasets[name].kind for name in settings.dataset_names}
    built_in = {kind: name for name, kind in kinds.items() if kind in KINDS}
    is_alike = len(built_in) < 2 or built_in.keys() == {"midi", "piano_roll"}
    if not (is_alike or settings.mixes_fields):
        found = " and ".join(f"{name} is {kind}" for kind, name in built_in.items())
        raise StudyError(f"{found}, so their fields differ. Mix datasets of one kind")
    for name in kinds if settings.is_mixture else ():
        if study.datasets[name].split.folds:
            raise StudyError(f"{name} has folds, which a mixture cannot use. Remove split.folds")
    unlabelled = [name for name, kind in kinds.items() if kind in _WITHOUT_CLASSES]
    if settings.balance and unlabelled:
        raise StudyError(
            f"{unlabelled[0]} is {kinds[unlabelled[0]]}, which has no classes. Remove balance"
        )


def _check_fold(settings: Experiment, study: Study) -> None:
    dataset = study.datasets.get(str(settings.dataset))
    folds = (dataset.split.folds or 0) if dataset else 0
    if settings.fold and settings.fold > folds:
        fix = f"Name one from 1 to {folds}" if folds else "Give it  split: {folds: 5}"
        raise StudyError(f"{settings.dataset} has no fold {settings.fold}. {fix}")


def _check_best_by(metric: str) -> None:
    if metric.removeprefix("ema_").startswith("test_"):
        raise StudyError(
            "weights that the test split has chosen score too well on it. Choose by "
            f"{metric.replace('test_', 'validation_', 1)}; a dataset without a validation split "
            "then gets one"
        )


def _check_metrics(names: tuple[str, ...]) -> None:
    if not names:
        return
    require("sklearn", "metrics", "metrics")
    from sklearn.metrics import get_scorer_names

    for name in names:
        if name not in (known := get_scorer_names()):
            raise StudyError(
                f"'{name}' is not one of scikit-learn's scorers; {suggest(name, known)}"
            )


def _check_further_tests(settings: Experiment, study: Study, in_place: set[str]) -> None:
    own = study.datasets.get(settings.dataset_names[0])
    for name in settings.also_test_on:
        _check_dataset(name, settings, study, in_place)
        if name in settings.dataset_names:
            raise StudyError(f"{name} is what the run trains on, and is tested already. Remove it")
        kind = study.datasets[name].kind
        if own and not settings.dataset_kind and kind != own.kind and kind in KINDS:
            raise StudyError(f"{name} is {kind}, and the run trains on {own.kind}. Name another")


def _check_is_a_run(run: Run, wanted: Path, study: Study) -> None:
    weights = study.weights_named(run, wanted)
    if not (
        study.run_named(run, wanted) or (weights.exists() and RunFolder.holding(weights.parent))
    ):
        raise StudyError(
            f"{wanted} is not a finished run, so nothing says how to build its model. Name a run "
            "or an experiment, or load the file in your task and list it under inputs"
        )


def _check_earlier_weights(run: Run, path: Path, study: Study) -> None:
    earlier = study.run_named(run, path)
    if earlier is None and not path.exists():
        raise StudyError(f"{path} does not exist. Name a safetensors file, a run or an experiment")
    if earlier and (other := other_weights(path)):
        key = {"best": "keep_best", "ema": "ema"}[other]
        if not getattr(earlier.settings, key):
            raise StudyError(f"{earlier.label} writes no {other}/. Set {key} there")
    same_data = earlier and earlier.settings.dataset_names == run.settings.dataset_names
    if earlier and same_data and earlier.settings.fold != run.settings.fold:
        raise StudyError(
            f"{earlier.label} is of another fold, so it has trained on this run's test samples. "
            f"Name only {earlier.experiment}, with all its folds, and the runs are paired by fold"
        )
    if earlier and run.label in (one.label for one in (earlier, *study.ancestors(earlier))):
        raise StudyError(
            f"{run.label} would start from itself, or use itself. Name another experiment"
        )


def _check_files(settings: Experiment) -> None:
    for path in settings.inputs:
        if not path.exists():
            raise StudyError(f"inputs: {path.absolute()} does not exist. Correct the path")
    if settings.resume_from and not (settings.resume_from / "checkpoint.json").exists():
        raise StudyError(
            f"resume_from: {settings.resume_from} is not a checkpoint. Name one of the "
            "folders in a run's checkpoints/"
        )


def _check_packages(settings: Experiment) -> None:
    if package := settings.strategy_spec.package:
        require(package, package, f"strategy {settings.strategy}")
    if is_address(settings.checkpoint_store or ""):
        check_protocols(str(settings.checkpoint_store))
    for tracker in settings.trackers:
        require(tracker, tracker, f"the tracker {tracker}")
