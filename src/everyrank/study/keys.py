"""The keys in the store's paths. Each digests what a dataset, an audit or a run is made from.

All are known before any job runs, so a run's key has the keys of its shards, not their samples.
"""

from functools import cache
from pathlib import Path

from everyrank.study.layout import KEY_LENGTH
from everyrank.study.provenance import starting_point
from everyrank.study.schema import Run, other_weights
from everyrank.study.state import StudyState
from everyrank.utils.storage import digest_of


class Keys:
    def __init__(self, state: StudyState, sources_are_final: bool = True) -> None:
        """A source that a user's rule may yet make, or make again, counts by its path alone."""
        self._state, self._sources_are_final = state, sources_are_final
        self._runs: dict[str, str] = {}
        self.dataset = cache(self._dataset)

    def _dataset(self, name: str) -> str:
        digests = self._state.digests
        return digests.dataset(name, self._sources_are_final)[:KEY_LENGTH]

    def audit(self, name: str) -> str:
        return self._state.digests.audit(name, self._sources_are_final)[:KEY_LENGTH]

    def run(self, run: Run) -> str:
        if run.label not in self._runs:
            self._runs[run.label] = self._run(run)
        return self._runs[run.label]

    def _run(self, run: Run) -> str:
        state, settings = self._state, run.settings
        wanted, study = settings.init_from, state.study
        earlier = study.starting_run(run)
        weights = study.weights_named(run, wanted) if wanted and not earlier else None
        made_from = [
            state.config(run).digest,
            run.chooses,
            [self.dataset(name) for name in settings.dataset_names],
            starting_point(settings, weights, state.digests.checksum),
            earlier and wanted and self._weights(run, wanted),
            *([name, self._weights(run, path)] for name, path in sorted(settings.uses.items())),
        ]
        return digest_of(made_from)[:KEY_LENGTH]

    def _weights(self, run: Run, wanted: Path) -> object:
        study = self._state.study
        if earlier := study.run_named(run, wanted):
            return [self.run(earlier), other_weights(wanted)]
        return self._state.digests.checksum(study.weights_named(run, wanted))
