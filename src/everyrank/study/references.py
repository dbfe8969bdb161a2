"""Checks that what a study refers to exists: sources, datasets, files and packages."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from everyrank.errors import DataError, StudyError, require
from everyrank.sources.listing import is_read_in_place
from everyrank.study.catalogue import CATALOGUE, Bundled
from everyrank.study.datasets import Dataset
from everyrank.study.document import KeyPath
from everyrank.study.experiments import Experiment
from everyrank.study.fields import expand_path
from everyrank.study.problems import Problems, suggest
from everyrank.study.schema import Run, Study
from everyrank.study.tasks import Grpo, OwnTask, Piano


def split_reference(reference: str) -> tuple[Path, str]:
    """Return the two halves of `file.py:name`."""
    file, _, name = reference.rpartition(":")
    return expand_path(file), name


def own_code(settings: Experiment) -> list[str]:
    """Return the `file.py:name` references of an experiment."""
    if isinstance(settings, Grpo):
        return [name for name in settings.model.rewards if ".py:" in name]
    return [settings.task] if isinstance(settings, OwnTask) else []


def check_references(study: Study, problems: Problems) -> None:
    @contextmanager
    def noted(at: KeyPath) -> Iterator[None]:
        try:
            yield
        except (StudyError, DataError) as error:
            problems.add(at, str(error))

    for name, dataset in study.datasets.items():
        with noted(("datasets", name, "source")):
            _check_source(dataset, study.layout.root)
    problems.raise_any()
    in_place = {name for name, dataset in study.datasets.items() if is_read_in_place(dataset)}
    check_code = cache(_check_code)
    for run in study.runs:
        at = ("experiments", run.experiment)
        with noted((*at, "dataset")):
            _check_dataset(run.settings, study, in_place)
        with noted((*at, "init_from")):
            _check_starting_weights(run, study)
        with noted(at):
            _check_files(run.settings)
            _check_packages(run.settings)
            for reference in own_code(run.settings):
                check_code(reference)


def _check_source(dataset: Dataset, results: Path) -> None:
    origin = dataset.origin
    if not isinstance(origin, Path):
        if origin.kind != dataset.kind:
            raise StudyError(f"{dataset.source} is not {dataset.kind}; set kind: {origin.kind}")
        if isinstance(origin, Bundled) and origin.package:
            require(origin.package, "quickstart", dataset.source)
    elif not origin.exists():
        names = [name for name, entry in CATALOGUE.items() if entry.kind == dataset.kind]
        raise StudyError(
            f"{origin.absolute()} does not exist. Correct the path, or for a built-in source: "
            f"{suggest(dataset.source, names)}"
        )
    elif results.resolve().is_relative_to(origin.resolve()) or origin.resolve().is_relative_to(
        results.resolve() / "data"
    ):
        raise StudyError(f"{origin} and the results folder {results} overlap. Keep them apart")


def _check_dataset(settings: Experiment, study: Study, in_place: set[str]) -> None:
    name = settings.dataset
    if name not in study.datasets:
        raise StudyError(f"there is no dataset '{name}'; {suggest(name, study.datasets)}")
    kind = study.datasets[name].kind
    if settings.dataset_kind not in (None, kind):
        raise StudyError(f"{settings.task} trains on {settings.dataset_kind}, and {name} is {kind}")
    if name in in_place:
        raise StudyError(
            f"{name} holds existing shards, which are only audited. To train on them, add "
            "repack: true to the dataset"
        )


def _check_starting_weights(run: Run, study: Study) -> None:
    path = run.settings.init_from
    if path is not None and study.starting_run(run) is None and not path.exists():
        raise StudyError(f"{path} does not exist. Name a safetensors file, a run or an experiment")
    chain = [run]
    while earlier := study.starting_run(chain[-1]):
        if earlier in chain:
            raise StudyError(f"{earlier.label} would start from itself. Name another experiment")
        chain.append(earlier)


def _check_files(settings: Experiment) -> None:
    if settings.resume_from and not (settings.resume_from / "checkpoint.json").exists():
        raise StudyError(
            f"resume_from: {settings.resume_from} is not a checkpoint. Name one of the "
            "folders in a run's checkpoints/"
        )
    prompt = settings.model.generate.prompt if isinstance(settings, Piano) else None
    if prompt and not expand_path(prompt).is_file():
        raise StudyError(f"model.generate.prompt: {prompt} does not exist. Name a MIDI file")


def _check_packages(settings: Experiment) -> None:
    if settings.strategy.startswith("zero"):
        require("deepspeed", "deepspeed", f"strategy {settings.strategy}")
    if isinstance(settings, Grpo) and settings.model.lora.enabled:
        require("peft", "grpo", "grpo with LoRA")
    if isinstance(settings, Piano) and settings.model.attention == "flash_attention_2":
        require("flash_attn", "flash", "attention: flash_attention_2")
    for tracker in settings.trackers:
        require(tracker, tracker, f"the tracker {tracker}")


def _check_code(reference: str) -> None:
    """Look for the name in the file without running it, which would import torch."""
    path, name = split_reference(reference)
    try:
        tree = ast.parse(path.read_bytes())
    except OSError as error:
        raise StudyError(f"{path.absolute()}: {error.strerror}. Correct the path") from error
    except SyntaxError as error:
        raise StudyError(f"{path}, line {error.lineno}: {error.msg}") from error
    defined = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    if name not in defined:
        raise StudyError(f"{path} does not define {name}; {suggest(name, defined)}")
