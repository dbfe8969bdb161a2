"""Finds the runs that choose weights or settings, and so need a validation split."""

from collections import defaultdict
from dataclasses import replace

from everyrank.study.schema import Run, Study
from everyrank.study.sweeps import run_name
from everyrank.utils.errors import StudyError
from everyrank.utils.marks import NotInKey, SameBits, marked
from everyrank.utils.settings import flattened
from everyrank.utils.storage import Record

# A sweep over these compares speed or memory, and nobody picks among them by a score.
_OF_THE_MACHINE = {"strategy", "tensor_parallel", "offload", "device", "threads", "portable"}
_OF_THE_MACHINE |= {"compile"}


def candidate_of(run: Run) -> Record:
    """Return the swept values by which a run could win. The others only repeat a setting."""
    settings = run.settings
    idle = (marked(settings, NotInKey) - {"init_from", "uses", "inputs"}) | marked(
        settings, SameBits
    )
    idle |= {"seed", "fold", *_OF_THE_MACHINE, *(f"model.{k}" for k in settings.follow_up_keys)}
    prefixes = tuple(f"{key}." for key in idle)
    return {k: v for k, v in flattened(run.swept).items() if not f"{k}.".startswith(prefixes)}


def sweep_chooses(runs: list[Run]) -> bool:
    """Whether one of an experiment's variants has several settings to pick from."""
    candidates = defaultdict(set)
    for run in runs:
        candidates[run.variant].add(run_name(candidate_of(run)))
    return any(len(found) > 1 for found in candidates.values())


def _built_on(study: Study, run: Run) -> set[str]:
    """Return the experiments that train on one of its datasets, and that it builds on."""
    try:
        chain = [run, *study.ancestors(run)]
    except StudyError:
        return set()  # `check_references` reports it, with its place in the file.
    names = set(run.settings.dataset_names)
    return {other.experiment for other in chain if names & set(other.settings.dataset_names)}


def with_choices(study: Study) -> Study:
    """Set `Run.chooses`, for all runs of an experiment alike, so that they have one split.

    An experiment that such a run builds on must not train on its validation samples either.
    """
    choosing = {
        name
        for name in study.experiments
        if sweep_chooses(runs := study.runs_of(name))
        or any(r.settings.chooses or r.searched for r in runs)
    }
    waiting = list(choosing)
    while waiting:
        earlier = set().union(*(_built_on(study, run) for run in study.runs_of(waiting.pop())))
        waiting += earlier - choosing
        choosing |= earlier
    experiments = {
        name: {key: replace(run, chooses=name in choosing) for key, run in runs.items()}
        for name, runs in study.experiments.items()
    }
    return replace(study, experiments=experiments)
