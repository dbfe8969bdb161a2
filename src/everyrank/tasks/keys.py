"""The keys that all experiments share. `utils/marks.py` explains their marks."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from everyrank.tasks.mixture import NameOrShares, Shares, shares_of
from everyrank.tasks.optimization import EarlyStopping, Optimizer, Schedule
from everyrank.tasks.strategies import STRATEGIES, StrategySpec
from everyrank.utils.findings import Allow
from everyrank.utils.marks import FixedForRun, NotInKey, SameBits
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
)

Device = Literal["cpu", "cuda"]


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


class ExperimentKeys(Settings):
    """Keys of every experiment."""

    task: Annotated[str, FixedForRun()]
    """One of the tasks below, or your own as `file.py:ClassName`."""
    dataset: Annotated[NameOrShares, FixedForRun(), NotInKey(lambda e: not e.is_mixture)]
    """One of the study's datasets, or several with their shares of the rows: `{a: 0.7, b: 0.3}`."""
    shares_from_step: Annotated[dict[Annotated[int, Field(ge=2)], Shares], FixedForRun()] = {}
    """Other shares from these steps on, as in `{9000: {a: 0.2, b: 0.8}}`."""
    balance: Annotated[bool, FixedForRun()] = False
    """Draw the classes equally often. A rare one repeats."""
    fold: Count | None = None
    """Train on only this fold, from 1, of a dataset with `split.folds`; by default on each."""
    world_size: Annotated[Count | Literal["auto"], SameBits()] = 1
    """Ranks in all, at least `tensor_parallel`. `auto` takes the cores or GPUs it can keep busy."""
    nodes: Annotated[Count, NotInKey()] = 1
    """Machines that the ranks are spread over, under Slurm."""
    elastic: Annotated[bool, NotInKey()] = False
    """Let other machines add ranks to the running job, with `everyrank join`."""
    strategy: Literal["exact", "ddp", "fsdp", "zero2", "zero3"] = "exact"
    """How ranks share the work."""
    shard_weights: Annotated[bool, SameBits()] = False
    """Under `exact`, each rank holds only a part of the weights and their state. Same bits."""
    share_gpus: Annotated[
        bool | None, SameBits(), NotInKey(lambda e: e.device == "cpu" or e.strategy_spec.is_exact)
    ] = None
    """Keep `world_size` when there are fewer GPUs, by sharing them; by default if it is swept."""
    tensor_parallel: Annotated[Count, SameBits(lambda e: bool(e.tensor_slices))] = 1
    """Ranks that split each layer; the rest of `world_size` is data parallel."""
    tensor_slices: Count | Literal["auto"] | None = None
    """Slices of each split layer, for one hash at any `tensor_parallel`, which implies `auto`."""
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
    workers: Annotated[Whole, NotInKey()] = 0
    """Processes for each rank that prepare batches ahead. The bits do not depend on it."""
    global_batch: Annotated[Count, FixedForRun()] = 256
    """Rows in a step."""
    micro_batch: Count = 64
    """Rows in one forward pass. The bits depend on it."""
    test_batch: Count | None = None
    """Rows in a batch of evaluation; by default `micro_batch`."""
    epochs: Count | None = 5
    """Passes over the training split."""
    steps: Count | None = None
    """Steps to train for, in place of `epochs`."""
    max_samples: Annotated[Count | None, FixedForRun()] = None
    """Train on a fixed random choice of this many samples."""
    max_test_samples: Count | None = None
    """Evaluate on a fixed random choice of this many samples."""
    seed: Annotated[Whole, FixedForRun()] = 42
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
    """The metric that says which are best; by default `validation_loss`."""
    best_is: Literal["lowest", "highest"] | None = None
    """Which way `best_by` is better, for a metric whose name does not say."""
    early_stopping: EarlyStopping | None = None
    """End the run once `best_by` has stopped getting better, and lead with the best weights."""
    also_test_on: Annotated[tuple[str, ...], NotInKey()] = ()
    """Other datasets of the study to score the finished run on."""
    checkpoint_every: Annotated[Count, NotInKey()] = 100
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[Count, NotInKey()] = 3
    """How many of the newest checkpoints stay."""
    checkpoint_store: Annotated[str | None, NotInKey()] = None
    """An fsspec address, such as `s3://bucket/runs`, to copy checkpoints to and resume from."""
    resume_from: UserPath | None = None
    """A checkpoint folder to resume from."""
    init_from: Annotated[UserPath | None, NotInKey()] = None
    """Initial weights: a safetensors file, a run folder, or `experiment[/run][/best]`."""
    init_partial: Annotated[bool, NotInKey(lambda e: e.init_from is None)] = False
    """Accept an `init_from` that covers only a part of the model."""
    uses: Annotated[dict[str, UserPath], NotInKey()] = {}
    """Frozen models for the task's `self.uses`, each a run as in `init_from`."""
    inputs: Annotated[tuple[UserPath, ...], NotInKey()] = ()
    """Other files or folders that the task reads. A change in them reruns it."""
    check_repeatable: Annotated[bool, NotInKey()] = True
    """Compute the first micro-batches twice, and stop at once if their bits differ."""
    cross_check_every: Annotated[Whole, NotInKey()] = 100
    """Steps between two checks of each rank's arithmetic by another rank; 0 for none."""
    allow: Annotated[Allow, NotInKey()] = ()
    """Codes of findings to overrule, where they are guesses."""
    parity_steps: Annotated[Whole, NotInKey()] = 3
    """First steps to check against a whole, plain model; with `shard_weights` by default 0."""
    stall_timeout: Annotated[Positive, NotInKey()] = 600
    """Seconds without progress after which the job ends and names the stuck rank."""
    cache_mb: Annotated[NonNegative, NotInKey()] = 256
    """A split up to this size, in MiB, stays in each rank's memory once read."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], NotInKey()] = ()
    """Where to send each step's numbers as well."""
    resources: Annotated[Resources, NotInKey()] = Resources()
    """What the job asks of a cluster."""
    model: Any = {}
    """The task's own settings."""
    variants: Annotated[dict[str, dict[str, Any]], NotInKey()] = {}
    """Named sets of changes, each crossed with `sweep`. The first is the baseline."""
    sweep: Annotated[dict[str, list[Any]], NotInKey()] = {}
    """Values to cross, one run for each combination; nested keys are dotted."""
    search: Annotated[dict[str, Any], NotInKey()] = {}
    """`trials`, and for each dotted key a list, or `uniform`, `log_uniform` or `integer` bounds."""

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
    def chooses(self) -> bool:
        """Whether it picks weights by a held-out score. `Run.chooses` also knows of sweeps."""
        return self.keep_best or self.early_stopping is not None or self.schedule.name == "plateau"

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
