"""Finds what a run trains on and starts from, when its job begins."""

from everyrank.study import pins, store
from everyrank.study.keys import Keys
from everyrank.study.provenance import Inputs
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.utils.errors import DataError


def inputs_of(study: Study, run: Run, key: str | None = None) -> Inputs:
    """Call it before the task's code is imported: an edit in between then counts as a change."""
    pins.pin(study.layout.pins, run.settings)
    state = StudyState(study)
    for name in run.settings.dataset_names:
        if state.dataset(name) is None:
            raise state.unsharded(name)
    if (provenance := state.provenance(run)) is None:
        earlier = next(e for e in study.earlier_runs(run) if state.stored(e) is None)
        raise DataError(f"{run.label} starts from {earlier.label}, or uses it. Train that first.")
    data = state.data_of(run)
    links = data.parent if run.chooses else data
    for name in run.settings.dataset_names if run.settings.is_mixture else ():
        store.symlink(state.data(name), links / name)
    key, used = key or Keys(state).run(run), state.used_weights(run)
    inputs = Inputs(provenance, data, state.starting_weights(run), key, used)
    state.digests.save()  # Or each run outside the pipeline would parse all code anew.
    return inputs
