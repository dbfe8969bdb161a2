"""A whole study, validated."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from everyrank.data.shards.manifest import WITH_VALIDATION, fold_folder, with_validation
from everyrank.data.sources.settings import DatasetKind
from everyrank.study.layout import Layout
from everyrank.study.run_folder import OTHER_WEIGHTS
from everyrank.tasks.keys import Device, Resources
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.errors import StudyError
from everyrank.utils.settings import Settings, UserPath

T = TypeVar("T")


class TopLevel(Settings):
    """Keys at the top of a study file."""

    results: UserPath = Path("results")
    """Everything is written below this folder."""
    device: Device = "cpu"
    """Where experiments train; `--profile gpu` makes it `cuda`."""
    resources: Resources = Resources()
    """What every job asks of a cluster, unless its experiment says otherwise."""
    datasets: dict[str, dict[str, Any]]
    """Datasets by name."""
    experiments: dict[str, dict[str, Any]] | None = None
    """Experiments by name. Without them, a study shards and audits."""


@dataclass(frozen=True)
class Run:
    experiment: str
    name: str
    settings: Experiment
    swept: dict[str, Any]
    folder: Path
    variant: str | None = None
    """None in an experiment without `variants`."""
    searched: tuple[str, ...] = ()
    """The keys whose values a `search` has drawn."""
    chooses: bool = False
    """It needs a validation split. `study/choosing.py` says when."""

    def view_of(self, dataset_folder: Path) -> Path:
        """Return the folder below a dataset's that has this run's splits."""
        folder = fold_folder(dataset_folder, self.settings.fold)
        return with_validation(folder) if self.chooses else folder

    @property
    def label(self) -> str:
        return f"{self.experiment}/{self.name}"


@dataclass(frozen=True)
class Study:
    document: dict[str, Any]
    files: tuple[Path, ...]
    layout: Layout
    resources: Resources
    datasets: dict[str, DatasetKind]
    experiments: dict[str, dict[str, Run]]

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.experiments.values() for run in runs.values()]

    def dataset(self, name: str) -> DatasetKind:
        return _pick(self.datasets, name, "the study has no dataset")

    def data_of(self, run: Run, datasets: Path | None = None) -> Path:
        """Return the folder with the `dataset.json` and the splits that a run trains on.

        For a mixture, `dataset_folders` finds one such for each dataset from it.
        """
        datasets = datasets or self.layout.data("")
        if not isinstance(run.settings.dataset, str):
            return datasets / WITH_VALIDATION if run.chooses else datasets
        return run.view_of(datasets / run.settings.dataset)

    def runs_of(self, experiment: str) -> list[Run]:
        return list(_pick(self.experiments, experiment, "the study has no experiment").values())

    def run(self, experiment: str, name: str | None = None) -> Run:
        runs = _pick(self.experiments, experiment, "the study has no experiment")
        if name is None and len(runs) > 1:
            raise StudyError(
                f"{experiment} is a sweep. Name one of its runs too: {', '.join(runs)}"
            )
        return _pick(runs, name or next(iter(runs)), f"{experiment} has no run")

    def starting_run(self, run: Run) -> Run | None:
        """Return the run of this study that `init_from` names, if it names one."""
        return self.run_named(run, run.settings.init_from)

    def run_named(self, run: Run, wanted: Path | None) -> Run | None:
        """Return the run of this study that a run means by a value of `init_from` or `uses`."""
        if wanted is None:
            return None
        if other_weights(wanted):
            wanted = wanted.parent
        if str(wanted) in self.experiments:
            return self._paired_with(run, str(wanted))
        runs = self.experiments.get(str(wanted.parent))
        # A folder of the user's may have an experiment's name.
        if runs and (wanted.name in runs or not wanted.exists()):
            return self.run(str(wanted.parent), wanted.name)
        if wanted.absolute() == self.layout.run(wanted.parent.name, wanted.name).absolute():
            return self.experiments.get(wanted.parent.name, {}).get(wanted.name)
        return None

    def earlier_runs(self, run: Run) -> list[Run]:
        """Return the runs of this study that a run starts from or uses."""
        named = (run.settings.init_from, *run.settings.uses.values())
        return [earlier for wanted in named if (earlier := self.run_named(run, wanted))]

    def ancestors(self, run: Run) -> list[Run]:
        """Return those and all that they build on. In a cycle, the run itself is among them."""
        found, waiting = dict[str, Run](), [run]
        while waiting:
            new = [e for e in self.earlier_runs(waiting.pop()) if e.label not in found]
            found |= {earlier.label: earlier for earlier in new}
            waiting += new
        return list(found.values())

    def _paired_with(self, run: Run, experiment: str) -> Run:
        """Return the experiment's only run, or else the one with the same fold and swept seed."""
        runs = self.runs_of(experiment)
        if run.settings.fold:
            runs = [
                earlier for earlier in runs if earlier.settings.fold == run.settings.fold
            ] or runs
        if len(runs) == 1:
            return runs[0]
        if "seed" in run.swept and all("seed" in earlier.swept for earlier in runs):
            paired = [earlier for earlier in runs if earlier.settings.seed == run.settings.seed]
            if len(paired) == 1:
                return paired[0]
            if not paired:
                raise StudyError(
                    f"{experiment} has no run with seed {run.settings.seed}. Sweep the same seeds "
                    f"in both, or name one run, as in {runs[0].label}"
                )
            raise StudyError(
                f"{experiment} has several runs with seed {run.settings.seed}. Name one of "
                f"these: {', '.join(earlier.label for earlier in paired)}"
            )
        raise StudyError(
            f"{experiment} is a sweep. Sweep the seed in both experiments to pair their runs, or "
            f"name one of these: {', '.join(earlier.label for earlier in runs)}"
        )

    def weights_named(self, run: Run, wanted: Path) -> Path:
        """Return the safetensors file that a value of `init_from` or `uses` means."""
        if earlier := self.run_named(run, wanted):
            return earlier.folder / other_weights(wanted) / WEIGHTS
        return wanted / WEIGHTS if wanted.is_dir() else wanted


def other_weights(wanted: Path) -> str:
    """Return `best` or `ema` if a run's name ends in that folder, and else nothing."""
    return wanted.name if wanted.parts[1:] and wanted.name in OTHER_WEIGHTS else ""


def _pick(choices: dict[str, T], name: str, complaint: str) -> T:
    if name not in choices:
        raise StudyError(f"{complaint} '{name}'. Choose from: {', '.join(choices)}")
    return choices[name]
