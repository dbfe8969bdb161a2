"""What the pipeline asks of a task before any rank starts, and so without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import model_validator

from everyrank.data.sources.settings import DatasetKind
from everyrank.tasks.conflicts import refuse_conflicts, refuse_uneven_split
from everyrank.tasks.keys import ExperimentKeys
from everyrank.tasks.mixture import with_later_datasets
from everyrank.tasks.strategies import STRATEGIES
from everyrank.utils.settings import merged
from everyrank.utils.user_code import beside, is_user_code

WEIGHTS = "model.safetensors"
ALL_STRATEGIES = tuple(STRATEGIES)


@dataclass(frozen=True)
class FollowUp:
    """A job that runs after training, and fills one folder of the run."""

    function: str
    """Called with the experiment's settings, the run's folder and an empty folder to fill."""
    folder: str
    inputs: tuple[Path, ...] = ()
    """Files whose change makes it run again."""


class Footprint(NamedTuple):
    """A rough and generous size, from which a cluster job's default memory follows."""

    million_weights: float = 50
    million_trained: float = 50
    activations_mb: float = 500


class Experiment(ExperimentKeys):
    """The keys of an experiment, with the hooks by which a task describes itself."""

    implementation: ClassVar[str] = ""
    """The `Task` class. Only ranks import it."""
    panels: ClassVar[str | None] = None
    """A function that takes a `FinishedRun`, and returns `Panel`s for the report."""
    commands: ClassVar[str | None] = None
    """A function that adds a built-in task's commands to the `everyrank` program."""
    trials: ClassVar[str | None] = None
    """A function that makes a built-in task's data and experiments for `everyrank doctor`."""
    follow_up_keys: ClassVar[tuple[str, ...]] = ()
    """Keys of `model` that only follow-ups read, so that changing them trains nothing."""
    keys_that_lay_out_rows: ClassVar[tuple[str, ...]] = ()
    """Keys of `model` that `Task.rows` reads. A run cannot resume once they have changed."""
    run_files: ClassVar[tuple[str, ...]] = ()
    """Patterns of files that only some runs export. A new run removes those of the old one."""
    memory_keys: ClassVar[tuple[str, ...]] = ()
    """What else to suggest, beside a smaller `micro_batch`, when memory runs out."""
    results_version: ClassVar[int] = 1
    """Raise it when the same settings and samples give other weights, to have runs trained anew."""
    has_known_sizes: ClassVar[bool] = False
    """Whether `tensor_slices: auto` can choose a count from the model's sizes."""
    mixes_fields: ClassVar[bool] = False
    """Whether the datasets of a mixture may differ in their kinds and fields."""
    dataset_kind: ClassVar[str | tuple[str, ...] | None] = None
    strategies: ClassVar[tuple[str, ...]] = ("exact", "ddp", "fsdp")
    task_defaults: ClassVar[dict[str, Any]] = {}

    def locate(self, reference: str) -> str:
        """A user's settings class names files from the folder that it is in."""
        return beside(self.task, reference)

    @property
    def task_reference(self) -> str:
        return self.locate(self.implementation)

    def panels_reference(self) -> str | None:
        return self.panels and self.locate(self.panels)

    def sizes_to_split(self) -> dict[str, int] | None:
        """Return the `model` sizes that tensor parallelism divides; None if there is no plan."""
        return None

    def depends_on_length(self) -> bool:
        """Whether anything but the built-in schedule may depend on `steps` or `epochs`."""
        return is_user_code(self.task)

    def libraries(self) -> list[str]:
        """Return the packages, beyond torch and NumPy, whose versions a run records."""
        return []

    def code(self) -> list[str]:
        """Return references to all that a run loads by name. Their imports are followed."""
        own_settings = [self.task] if is_user_code(self.task) else []
        return list(dict.fromkeys([*own_settings, self.task_reference]))

    def starting_files(self) -> list[Path]:
        """Return the files of a pretrained model that `build_model` reads."""
        return []

    def hub_models(self) -> dict[str, str | None]:
        """Return the Hugging Face models that the task loads, each with its revision if given."""
        return {}

    def tokenizer_keys(self) -> dict[str, Any] | None:
        """Return the keys that choose the tokenizer, if the task tokenizes text before training."""
        return None

    def rows_of(self, samples: int, tokens: int | None, info: dict[str, Any]) -> int | None:
        """Return the rows that a training split makes, or None if only the task can tell."""
        return None if self.keys_that_lay_out_rows else samples

    def footprint(self) -> Footprint:
        """Return the model's size on one rank."""
        return Footprint()

    def follow_ups(self) -> dict[str, FollowUp]:
        """Return the jobs that follow training. Each becomes a rule, `<name>_<experiment>`."""
        return {}

    def check_dataset(self, dataset: DatasetKind) -> None:
        """Raise `StudyError` if the task cannot work with a dataset of these settings."""

    def check(self) -> None:
        """Raise `StudyError` if a file or package is missing. It runs before any job."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        implied: dict[str, Any] = {"world_size": given.get("tensor_parallel", 1)}
        if given.get("steps") is not None:
            implied["epochs"] = None
        can_slice = given.get("strategy", "exact") == "exact" and given.get("threads", 1) == 1
        if "tensor_parallel" in given and cls.has_known_sizes and can_slice:
            implied["tensor_slices"] = None if given.get("compile") else "auto"
        if given.get("shard_weights"):
            implied["parity_steps"] = 0
        if given.get("best_by") or given.get("early_stopping") is not None:
            implied["keep_best"] = True
        return merged(cls.task_defaults | implied, with_later_datasets(given))

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.strategy not in self.strategies:
            choices = ", ".join(self.strategies)
            raise ValueError(f"{self.task} cannot run under {self.strategy}; choose {choices}")
        refuse_conflicts(self)
        if self.tensor_parallel > 1 or self.tensor_slices:
            refuse_uneven_split(self, self.sizes_to_split())
        return self
