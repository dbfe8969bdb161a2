"""The keys that all experiments share, and what the pipeline asks of a task without torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from everyrank.data.sources.settings import DatasetKind
from everyrank.tasks.mixture import NameOrShares, Shares, shares_of, with_later_datasets
from everyrank.tasks.optimization import EarlyStopping, Optimizer, Schedule
from everyrank.tasks.strategies import STRATEGIES, StrategySpec, strategies_with
from everyrank.utils.corrections import Correction
from everyrank.utils.metrics import direction
from everyrank.utils.settings import (
    Count,
    NonNegative,
    Patterns,
    Positive,
    Probability,
    Settings,
    UserPath,
    Whole,
    merged,
)
from everyrank.utils.user_code import beside, is_user_code

Device = Literal["cpu", "cuda"]
WEIGHTS = "model.safetensors"
ALL_STRATEGIES = tuple(STRATEGIES)


class Resources(Settings):
    """What a job asks of a cluster."""

    partition: str | None = None
    """The Slurm partition."""
    account: str | None = None
    """The Slurm account."""
    time_minutes: Count | None = None
    """The time limit of one attempt; by default 240."""
    memory_mb: Count | None = None
    """Memory for each node; by default an estimate from the ranks and the model."""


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


class Experiment(Settings):
    """Keys of every experiment."""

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
    before_it_was_a_key: ClassVar[dict[str, Any]] = {}
    """Values for runs that were stored without these keys, where today's default is another."""
    corrections: ClassVar[tuple[Correction, ...]] = ()
    """Fixes of the task. Stored runs that one of them affects are trained again."""
    dataset_kind: ClassVar[str | tuple[str, ...] | None] = None
    strategies: ClassVar[tuple[str, ...]] = ("exact", "ddp", "fsdp")
    task_defaults: ClassVar[dict[str, Any]] = {}

    task: str
    """One of the tasks below, or your own as `file.py:ClassName`."""
    dataset: NameOrShares
    """One of the study's datasets, or several with their shares of the rows: `{a: 0.7, b: 0.3}`."""
    shares_from_step: dict[Annotated[int, Field(ge=2)], Shares] = {}
    """Other shares from these steps on, as in `{9000: {a: 0.2, b: 0.8}}`."""
    balance: bool = False
    """Draw the classes equally often. A rare one repeats."""
    fold: Count | None = None
    """Train on only this fold, from 1, of a dataset with `split.folds`; by default on each."""
    world_size: Count | Literal["auto"] = 1
    """Ranks in all, at least `tensor_parallel`. `auto` takes the cores or GPUs it can keep busy."""
    nodes: Count = 1
    """Machines that the ranks are spread over, under Slurm."""
    strategy: Literal["exact", "ddp", "fsdp", "zero2", "zero3"] = "exact"
    """How ranks share the work."""
    shard_weights: bool = False
    """Under `exact`, each rank holds only a part of the weights and their state. Same bits."""
    share_gpus: bool | None = None
    """Keep `world_size` when there are fewer GPUs, by sharing them; by default if it is swept."""
    tensor_parallel: Count = 1
    """Ranks that split each layer; the rest of `world_size` is data parallel."""
    tensor_slices: Count | None = None
    """Compute split layers in this many slices, for one hash at any `tensor_parallel`."""
    offload: bool = False
    """Under `zero2` and `zero3`, keep the optimizer (and `zero3`'s weights) in CPU memory."""
    device: Device = "cpu"
    """By default the study's `device`."""
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    """`bf16` is autocast over fp32 weights; `auto` takes it where the device has it natively."""
    threads: Count = 1
    """Threads for each rank. The bits depend on it."""
    portable: bool = False
    """Pin the CPU's kernels, for one hash on any x86-64 processor with AVX2. It is slower."""
    compile: bool = False
    """Train the model's blocks through `torch.compile`. The hash is then another one."""
    workers: Whole = 0
    """Processes for each rank that prepare batches ahead. The bits do not depend on it."""
    global_batch: Count = 256
    """Rows in a step."""
    micro_batch: Count = 64
    """Rows in one forward pass. The bits depend on it."""
    test_batch: Count | None = None
    """Rows in a batch of evaluation; by default `micro_batch`."""
    epochs: Count | None = 5
    """Passes over the training split."""
    steps: Count | None = None
    """Steps to train for, in place of `epochs`."""
    max_samples: Count | None = None
    """Train on a fixed random choice of this many samples."""
    max_test_samples: Count | None = None
    """Evaluate on a fixed random choice of this many samples."""
    seed: Whole = 42
    """Decides the initial weights, the order of samples, dropout and sampling."""
    optimizer: Optimizer = Optimizer()
    """The update rule."""
    schedule: Schedule = Schedule()
    """The learning rate over time."""
    clip_norm: Positive | None = None
    """Scale the whole gradient down to this norm when it is larger."""
    freeze: Patterns = ()
    """Patterns of the names of weights to leave as they are, such as `network.conv1.*`."""
    ema: Probability | None = None
    """The decay of a moving average of the weights, which is evaluated too and kept in `ema/`."""
    evaluate_every: Whole | None = None
    """Steps between evaluations; by default each epoch; 0 for the end only."""
    metrics: Patterns = ()
    """Names of scikit-learn's scorers, computed on all held-out predictions together."""
    keep_best: bool = False
    """Also keep the best weights, in `best/`. `best_by` and `early_stopping` turn this on."""
    best_by: str | None = None
    """The metric that says which are best; by default `validation_loss`, or else `test_loss`."""
    best_is: Literal["lowest", "highest"] | None = None
    """Which way `best_by` is better, for a metric whose name does not say."""
    early_stopping: EarlyStopping | None = None
    """End the run once `best_by` has stopped getting better."""
    also_test_on: tuple[str, ...] = ()
    """Other datasets of the study to score the finished run on."""
    checkpoint_every: Count = 100
    """Steps between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints stay."""
    resume_from: UserPath | None = None
    """A checkpoint folder to resume from."""
    init_from: UserPath | None = None
    """Initial weights: a safetensors file, a run folder, or `experiment[/run][/best]`."""
    init_partial: bool = False
    """Accept an `init_from` that covers only a part of the model."""
    inputs: tuple[UserPath, ...] = ()
    """Other files or folders that the task reads. A change in them reruns it."""
    check_repeatable: bool = True
    """Compute the first micro-batches twice, and stop at once if their bits differ."""
    parity_steps: Whole = 3
    """First steps to check against a whole, plain model; with `shard_weights` by default 0."""
    stall_timeout: Positive = 600
    """Seconds without progress after which the job ends and names the stuck rank."""
    cache_mb: NonNegative = 256
    """A split up to this size, in MiB, stays in each rank's memory once read."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where to send each step's numbers as well."""
    resources: Resources = Resources()
    """What the job asks of a cluster."""
    model: Any = {}
    """The task's own settings."""
    variants: dict[str, dict[str, Any]] = {}
    """Named sets of changes, each crossed with `sweep`. The first is the baseline."""
    sweep: dict[str, list[Any]] = {}
    """Values to cross, one run for each combination; nested keys are dotted."""

    @classmethod
    def as_recorded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Return a stored run's settings, with what it did for keys that it did not have."""
        return merged(cls.before_it_was_a_key, stored)

    @property
    def dataset_names(self) -> list[str]:
        return list(shares_of(self.dataset))

    @property
    def dataset_label(self) -> str:
        return ", ".join(self.dataset_names)

    @property
    def is_mixture(self) -> bool:
        return not isinstance(self.dataset, str)

    @property
    def scored_by_name(self) -> list[str]:
        """The datasets that have metrics of their own, such as `test_web_loss`."""
        return [*(self.dataset_names if self.is_mixture else ()), *self.also_test_on]

    @property
    def best_direction(self) -> int:
        """1 if a higher `best_by` is better, -1 if a lower one is, and 0 if nothing says."""
        given = {"highest": 1, "lowest": -1, None: 0}[self.best_is]
        return given or direction(self.best_by or "loss")

    @property
    def strategy_spec(self) -> StrategySpec:
        return STRATEGIES[self.strategy]

    @property
    def has_sharded_weights(self) -> bool:
        return self.shard_weights or self.strategy_spec.shards_weights

    @property
    def strategy_reference(self) -> str:
        spec = self.strategy_spec
        return str(spec.sharded_implementation) if self.shard_weights else spec.implementation

    @property
    def micro_batches(self) -> int:
        """Micro-batches in a full step."""
        return math.ceil(self.global_batch / self.micro_batch)

    def locate(self, reference: str) -> str:
        """A user's settings class names files from the folder that it is in."""
        return beside(self.task, reference)

    @property
    def task_reference(self) -> str:
        return self.locate(self.implementation)

    def panels_reference(self) -> str | None:
        return self.panels and self.locate(self.panels)

    def unused_keys(self) -> list[str]:
        """Return the dotted keys that the others leave without effect. They rerun nothing."""
        unused = {
            "share_gpus": self.device == "cpu" or self.strategy_spec.is_exact,
            "init_partial": self.init_from is None,
        }
        if not is_user_code(self.task):  # A custom optimizer or schedule may read any of these.
            unused |= {f"optimizer.{key}": True for key in self.optimizer.unused_keys()}
            unused["schedule.factor"] = self.schedule.name != "step"
            unused["schedule.final_share"] = self.schedule.name in ("constant", "step")
        return [key for key, is_idle in unused.items() if is_idle]

    def idle_model_keys(self) -> tuple[str, ...]:
        """Return the keys of `model` that the others leave without effect."""
        return ()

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
        if given.get("shard_weights"):
            implied["parity_steps"] = 0
        if given.get("best_by") or given.get("early_stopping") is not None:
            implied["keep_best"] = True
        return merged(cls.task_defaults | implied, with_later_datasets(given))

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either epochs or steps")
        if self.strategy not in self.strategies:
            choices = ", ".join(self.strategies)
            raise ValueError(f"{self.task} cannot run under {self.strategy}; choose {choices}")
        self._check_strategy()
        if self.steps and max(self.shares_from_step, default=0) > self.steps:
            raise ValueError(f"shares_from_step names a step after the last, {self.steps:,}")
        if (self.shard_weights or self.tensor_slices) and self.threads > 1 and self.device == "cpu":
            raise ValueError(
                "threads would round a shard differently from a whole tensor; add ranks instead"
            )
        if self.compile and (self.portable or self.tensor_slices or self.tensor_parallel > 1):
            raise ValueError("compile does not go with portable or tensor parallelism; remove one")
        if self.workers and self.threads > 1:
            raise ValueError("a worker has one thread, and could round differently; remove threads")
        if not self.best_direction:
            raise ValueError(f"is a higher {self.best_by} better? Add best_is: highest or lowest")
        if self.early_stopping and self.evaluate_every == 0:
            raise ValueError("early_stopping counts evaluations; remove evaluate_every: 0")
        if self.world_size == "auto" and self.nodes > 1:
            raise ValueError("on several nodes, world_size has to be a number")
        for key, parts in (("tensor_parallel", self.tensor_parallel), ("nodes", self.nodes)):
            if self.world_size != "auto" and self.world_size % parts:
                raise ValueError(
                    f"make world_size ({self.world_size}) a multiple of {key} ({parts})"
                )
        if self.tensor_parallel > 1 or self.tensor_slices:
            self._check_tensor_parallel()
        return self

    def _check_strategy(self) -> None:
        for key, is_set, capability in (
            ("shard_weights", self.shard_weights, "sharded_implementation"),
            ("tensor_parallel", self.tensor_parallel > 1, "can_tensor_parallel"),
            ("tensor_slices", self.tensor_slices, "is_exact"),
            ("offload", self.offload, "can_offload"),
            ("ema", self.ema, "can_ema"),
            ("compile", self.compile, "can_compile"),
        ):
            if is_set and not getattr(self.strategy_spec, capability):
                able = strategies_with(capability)
                raise ValueError(f"{key} goes with strategy {able}, not {self.strategy}")

    def _check_tensor_parallel(self) -> None:
        key = "tensor_slices" if self.tensor_slices else "tensor_parallel"
        parts, sizes = getattr(self, key), self.sizes_to_split()
        if sizes is None:
            raise ValueError(f"{self.task} has no tensor-parallel plan; remove {key}")
        if parts % self.tensor_parallel:
            raise ValueError(
                f"make {key} ({parts}) a multiple of tensor_parallel ({self.tensor_parallel})"
            )
        for name, size in sizes.items():
            if size % parts:
                raise ValueError(f"make model.{name} ({size}) a multiple of {key} ({parts})")
