"""The schema that all experiments share."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from everyrank.study.fields import (
    Count,
    NonNegative,
    Positive,
    Probability,
    Settings,
    Share,
    UserPath,
    Whole,
)

Device = Literal["cpu", "cuda"]


class Optimizer(Settings):
    """The update rule."""

    name: Literal["adam", "adamw", "sgd"] = "adam"
    """`adamw` spares biases and norm weights from decay."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """L2 penalty, or decoupled decay under `adamw`."""
    betas: tuple[Probability, Probability] = (0.9, 0.999)
    """For `adam` and `adamw`."""
    eps: Positive = 1e-8
    """For `adam` and `adamw`."""
    momentum: Probability = 0.0
    """For `sgd`."""


class Schedule(Settings):
    """How the learning rate changes."""

    name: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises to its peak."""
    final_share: Share = 0.1
    """The share of the peak at which `cosine` ends."""


class Resources(Settings):
    """What a job asks of a cluster."""

    partition: str | None = None
    """The Slurm partition."""
    account: str | None = None
    """The Slurm account."""
    time_minutes: Count | None = None
    """The time limit of one attempt."""
    memory_mb: Count | None = None
    """Memory for each node."""


class Experiment(Settings):
    """Keys of every experiment."""

    dataset_kind: ClassVar[str | None] = None
    strategies: ClassVar[tuple[str, ...]] = ("exact", "ddp", "fsdp")
    task_defaults: ClassVar[dict[str, Any]] = {}

    task: str
    """`cnn`, `mlp`, `piano`, `grpo`, or your own as `file.py:ClassName`."""
    dataset: str
    """The name of one of the study's datasets."""
    world_size: Count | Literal["auto"] = 1
    """Ranks in all, at least `tensor_parallel`. `auto` takes the cores or GPUs it can keep busy."""
    nodes: Count = 1
    """Machines that the ranks are spread over, under Slurm."""
    strategy: Literal["exact", "ddp", "fsdp", "zero2", "zero3"] = "exact"
    """How ranks share the work."""
    tensor_parallel: Count = 1
    """Ranks that split each layer; the rest of `world_size` is data parallel."""
    offload: bool = False
    """Under `zero2` and `zero3`, keep the optimizer (and `zero3`'s weights) in CPU memory."""
    device: Device = "cpu"
    """By default the study's `device`."""
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    """`bf16` is autocast over fp32 weights; `auto` takes it where the device has it natively."""
    threads: Count = 1
    """Threads for each rank. The bits depend on it."""
    global_batch: Count = 256
    """Rows in a step."""
    micro_batch: Count = 64
    """Rows in one forward pass. The bits depend on it."""
    test_batch: Count | None = None
    """Rows in one pass of evaluation; by default `micro_batch`."""
    epochs: Count | None = 5
    """Passes over the training split."""
    steps: Count | None = None
    """Steps to train for, in place of `epochs`."""
    max_samples: Count | None = None
    """Train on a fixed random choice of this many samples."""
    max_test_samples: Count | None = None
    """Evaluate on a fixed random choice of this many samples."""
    seed: Whole = 42
    """Decides the first weights, the order of samples, dropout and sampling."""
    optimizer: Optimizer = Optimizer()
    """The update rule."""
    schedule: Schedule = Schedule()
    """The learning rate over time."""
    clip_norm: Positive | None = None
    """Scale the whole gradient down to this norm when it is larger."""
    evaluate_every: Whole | None = None
    """Steps between evaluations; by default each epoch; 0 for the end only."""
    keep_best: bool = False
    """Also keep, in `best/`, the weights with the lowest validation loss (or else test loss)."""
    checkpoint_every: Count = 100
    """Steps between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints stay."""
    resume_from: UserPath | None = None
    """A checkpoint folder to carry on from."""
    init_from: UserPath | None = None
    """First weights: a safetensors file, a run folder, or another experiment's name."""
    init_partial: bool = False
    """Accept an `init_from` that covers only a part of the model."""
    parity_steps: Whole = 3
    """First steps to check against a plain model; 0 for a model too large for one device."""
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
    sweep: dict[str, list[Any]] = {}
    """Values to cross, one run for each combination; nested keys are dotted."""

    @property
    def micro_batches(self) -> int:
        """Micro-batches in a full step."""
        return math.ceil(self.global_batch / self.micro_batch)

    def sizes_to_split(self) -> dict[str, int]:
        """Return the model settings that tensor parallelism divides; none if it has no plan."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        implied: dict[str, Any] = {"world_size": given.get("tensor_parallel", 1)}
        if given.get("steps") is not None:
            implied["epochs"] = None
        return merged(cls.task_defaults | implied, given)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either epochs or steps")
        if self.strategy not in self.strategies:
            choices = ", ".join(self.strategies)
            raise ValueError(f"{self.task} cannot run under {self.strategy}; choose {choices}")
        if self.offload and not self.strategy.startswith("zero"):
            raise ValueError("offload needs strategy zero2 or zero3")
        if self.world_size == "auto" and self.nodes > 1:
            raise ValueError("on several nodes, world_size has to be a number")
        for key, parts in (("tensor_parallel", self.tensor_parallel), ("nodes", self.nodes)):
            if self.world_size != "auto" and self.world_size % parts:
                raise ValueError(
                    f"make world_size ({self.world_size}) a multiple of {key} ({parts})"
                )
        if self.tensor_parallel > 1:
            self._check_tensor_parallel()
        return self

    def _check_tensor_parallel(self) -> None:
        if self.strategy.startswith("zero"):
            raise ValueError("tensor_parallel goes with strategy exact, ddp or fsdp")
        if not self.sizes_to_split():
            raise ValueError("only mlp and piano have a tensor-parallel plan; remove the setting")
        for key, size in self.sizes_to_split().items():
            if size % self.tensor_parallel:
                raise ValueError(
                    f"make model.{key} ({size}) a multiple of "
                    f"tensor_parallel ({self.tensor_parallel})"
                )


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` laid over it, block by block."""
    result = dict(base)
    for key, value in changes.items():
        both_blocks = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_blocks else value
    return result
