"""`Steps`: the same weights on any number of ranks, in a user's own training loop."""

import atexit
import gc
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import default_collate

from everyrank.core import loop_checks, replicas
from everyrank.core.buffers import known_caches
from everyrank.core.dataset_reader import DatasetReader
from everyrank.core.distributed import (
    Group,
    all_reduce,
    group_size,
    init_process_group,
    launched_world_size,
)
from everyrank.core.engine import Groups, StepEngine
from everyrank.core.gradients import GradientSum
from everyrank.core.prefetch import MicroBatch, Prefetcher
from everyrank.core.recorder import Recorder
from everyrank.core.sampler import SampleEpochs, StepRows, StepSampler
from everyrank.core.seeding import enable_determinism, seed_everything
from everyrank.core.transformers_state import reset_ropes
from everyrank.utils.errors import TrainingError


class Step:
    """One update. Iterate over it for this rank's micro-batches, and then step the optimizer."""

    def __init__(
        self, owner: "Steps", rows: StepRows, local: list[MicroBatch], kept: int, count: float
    ) -> None:
        self._owner, self._rows, self._local = owner, rows, local
        self.number = rows.number
        """Counted from 1."""
        self.epoch = rows.epoch
        """Counted from 1."""
        self.ends_epoch = rows.ends_epoch
        """Whether it is an epoch's last step."""
        self.rows = self.batch_size = kept
        """Samples in the whole step, on all ranks together, without any that `collate` dropped."""
        self.count = count
        """The sum of `count(batch)` over the whole step; without that function, `rows`."""
        self._index: int | None = None
        self._has_begun = False
        self._sums: dict[str, float] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:
            raise TrainingError(f"step {self.number}: its micro-batches can be run only once.")
        self._has_begun = True
        earlier = self._owner._begin_inner_loop()
        engine, watch = self._owner._engine, self._owner._watch
        for micro in engine.micro_batches(self._rows, self._local):
            self._index = micro.index
            reset_ropes(watch.ropes)
            with watch.micro_batch():
                yield micro.batch
        self._index, totals = None, engine.reduce()
        assert totals, "no overflow check is deferred"
        for parameter, gradient in earlier:
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        engine.finish(self._rows, totals)
        self._sums = {name: float(mean.total) for name, mean in totals.metrics.items()}
        self._owner._recorder.after_inner_loop(totals.inputs, self._sums)

    def add(self, **metrics: Any) -> None:
        """Inside the inner loop, add numbers or tensors of one entry to the step's `sums`."""
        if self._index is None:
            raise TrainingError("step.add counts for a micro-batch; call it inside the inner loop.")
        self._owner._engine.metrics.add(self._index, metrics)

    @property
    def is_complete(self) -> bool:
        """Whether the inner loop has run to its end."""
        return self._sums is not None

    @property
    def sums(self) -> Mapping[str, float]:
        """What all ranks have given to `add` in this step."""
        if self._sums is None:
            raise TrainingError("step.sums needs all micro-batches; read it after the inner loop.")
        return self._sums


def _wait_for_gloo_threads() -> None:
    """After a collective has returned, gloo's thread still needs the GIL to free its tensors.

    Once Python has begun to exit, that aborts the process: "terminate called without an active
    exception". torch has no call that waits for it; `destroy_process_group` leaves it running.
    """
    time.sleep(0.3)


def _join_ranks(device: torch.device) -> Group:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Seeds and NCCL's messages go to the current one.
    if not dist.is_initialized() and launched_world_size() > 1:
        init_process_group(device)
    if not dist.is_initialized():
        return None
    atexit.unregister(_wait_for_gloo_threads)
    atexit.register(_wait_for_gloo_threads)
    return dist.group.WORLD


def _init_grad_scalers(device: torch.device) -> None:
    """A GradScaler can only step once it has scaled a loss, which an idle rank never does."""
    for found in gc.get_objects():
        if issubclass(type(found), torch.amp.GradScaler) and found._device == device.type:
            found.scale(torch.zeros((), device=device))


class Steps:
    """The steps of a run, which give the same weights under `python` and under any `torchrun`.

    Args:
        model: All that is trained, on its device. Rank 0's weights are copied to the others.
        dataset: Anything with `__len__` and `__getitem__`, whole on every rank.
        global_batch: Samples in a step.
        micro_batch: Samples in a forward pass. The bits depend on it.
        epochs: The length of the run. Give this or `steps`.
        steps: The length of the run in steps.
        seed: Decides the order of the samples and all random draws in the loop.
        start: The number of steps that a restored model has already taken.
        shuffle: Whether each epoch has a new order.
        collate: Makes a batch of a list of samples.
        count: Tells how many terms a batch's loss has, such as its tokens.
        workers: Processes that read batches ahead. The bits do not depend on it.
        threads: torch's threads. The bits depend on it.
        buffer_reductions: `sum`, `max`, `min` or `mean`, for patterns of buffers' names.
        check_repeatable: Read the first micro-batch twice, and stop if it differs.
        record: A folder for each step's fingerprint, which `everyrank diff` compares.
        trace_step: A step to record there in detail.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        *,
        global_batch: int,
        micro_batch: int,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        start: int = 0,
        shuffle: bool = True,
        collate: Callable[[list[Any]], Any] = default_collate,
        count: Callable[[Any], Any] | None = None,
        workers: int = 0,
        threads: int = 1,
        buffer_reductions: Mapping[str, str] | None = None,
        check_repeatable: bool = True,
        record: str | Path | None = None,
        trace_step: int | None = None,
    ) -> None:
        loop_checks.refuse_wrapped(model)
        sizes = {"global_batch": global_batch, "micro_batch": micro_batch}
        loop_checks.validate_arguments(dataset, epochs, steps, **sizes)
        source = SampleEpochs(partial(np.arange, len(dataset)), (seed,) if shuffle else None)
        self._sampler = StepSampler(source, global_batch, micro_batch, epochs, steps)
        self.plan, self.seed = self._sampler.plan, seed
        if not 0 <= start <= len(self):
            raise TrainingError(f"start is {start}, and the run has {len(self)} steps.")
        self._model, self._start, self._count, self._workers = model, start, count, workers
        self._reader, self._dropped = DatasetReader(dataset, collate, seed, self._sampler), 0
        self._check_repeatable = check_repeatable

        self._device = next(model.parameters()).device
        enable_determinism(threads, self._device)
        self._group = group = _join_ranks(self._device)
        self.rank = group.rank() if group else 0
        """For printing and saving on one rank."""
        self.world_size = group_size(group)
        """The number of ranks."""
        shapes = [parameter.shape for parameter in model.parameters()]
        given = {"batch sizes or dataset's length": self.plan, "epochs or steps": len(self)}
        given |= {"seed": seed, "start": start, "shuffle": shuffle, "model": shapes}
        if unlike := replicas.differing(given, group):
            raise TrainingError(
                f"the ranks differ in their {', '.join(unlike)}. Give every rank the same "
                "arguments and the whole dataset; Steps shares it out."
            )
        replicas.broadcast_model(model, group)
        buffers = (known_caches(model), buffer_reductions or {})
        self._engine = StepEngine(
            model, self._sampler, source.samples, Groups(group, group), seed, *buffers, workers
        )
        self._watch, self._has_begun = loop_checks.LoopWatch(model, check_repeatable), False
        self._trained: list[int] | None = None
        settings = sizes | {"steps": len(self), "seed": seed, "samples": len(dataset)}
        settings |= {"shuffle": shuffle, "threads": threads}
        self._recorder = Recorder(model, self._engine, group, settings, start, record, trace_step)
        self.ledger: list[dict[str, Any]] = []
        """For each epoch so far: the samples `expected`, `used`, `missing` and `repeated`."""

    def __len__(self) -> int:
        """The steps of the whole run, those before `start` included, as a scheduler needs."""
        return self._sampler.steps

    def _local_indices(self, step: int) -> range:
        return self._engine.balancer.indices(step)

    def __iter__(self) -> Generator[Step, None, None]:
        if self._has_begun:
            raise TrainingError(
                "these steps have been run, and would repeat their order and their random draws. "
                "Give Steps all the epochs, and iterate over it once."
            )
        self._has_begun, first = True, self._start + 1
        if self._check_repeatable and first <= len(self):
            self._reader.check_repeatable(self._sampler.step(first))
        if not self._local_indices(first):
            _init_grad_scalers(self._device)
        read = self._reader.read
        prefetcher = Prefetcher(self._sampler, read, self._local_indices, first, self._workers)
        with ExitStack() as stack:
            for resource in (prefetcher, self._engine, self._recorder):
                stack.enter_context(closing(resource))
            stack.enter_context(self._model.register_forward_pre_hook(loop_checks.refuse_ddp))
            stack.enter_context(register_optimizer_step_pre_hook(self._watch.before_update))
            for number in range(first, len(self) + 1):
                rows = self._sampler.step(number)
                yield from self._run(rows, list(prefetcher.fetch(number)))

    def _run(self, rows: StepRows, local: list[MicroBatch]) -> Iterator[Step]:
        dropped = sum(micro.rows - len(micro.spans) for micro in local)
        if self._reader.may_drop:
            dropped = int(all_reduce(torch.tensor(dropped), self._group))
        self._dropped, kept = self._dropped + dropped, rows.size - dropped
        step = Step(self, rows, local, kept, self._total_count(local, kept))
        self._recorder.begin_step(rows, local, self._reader)
        self._watch.note_gradients()
        seed_everything(self.seed, rows.number, "step")
        yield step
        if not step.is_complete:
            raise TrainingError(
                f"step {rows.number}: the inner loop was left early or not entered, so samples "
                "would go unused. Let `for batch in step` run to its end on every rank."
            )
        self._recorder.end_step()
        if rows.ends_epoch or rows.number == len(self):
            self._close_epoch(rows)

    def _total_count(self, local: list[MicroBatch], kept: int) -> float:
        if self._count is None:
            return kept
        for micro in local:
            micro.count = float(self._count(micro.batch))
        return self._engine.total_count(local)

    def _begin_inner_loop(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Return the gradients that this step has made so far, which every rank has alike."""
        earlier = self._watch.new_gradients()
        self._watch.begin_inner_loop(bool(earlier))
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if list(map(id, trained)) != self._trained:  # Weights have been frozen or unfrozen.
            self._trained = list(map(id, trained))
            gradients = GradientSum(trained, self._group, self._engine.most_micro_batches)
            self._engine.use_gradients(gradients, in_users_loop=True)
        self._engine.buffers.snapshot()
        self._engine.gradients.tiny = None  # Each step decides, so that `start` needs no state.
        self._model.zero_grad()  # It holds the last step's, if the script zeroes them later.
        return earlier

    def _close_epoch(self, last: StepRows) -> None:
        is_first = last.epoch == self.plan.epoch_of(self._start + 1)
        first_row = self.plan.micro_batches(self._start + 1)[0].start if is_first else 0
        found = self._engine.close_epoch(last, first_row)
        dropped, self._dropped = self._dropped, 0
        self.ledger.append({"epoch": last.epoch} | found)
        if found["missing"] != dropped or found["repeated"]:
            raise TrainingError(
                f"epoch {last.epoch}: {found['missing']:,} samples were missed and "
                f"{found['repeated']:,} repeated, so these weights cannot be trusted."
            )
        if self.world_size > 1 and replicas.differing(
            {"weights": replicas.weights_hash(self._model)}, self._group
        ):
            raise TrainingError(
                f"epoch {last.epoch}: the ranks' weights have drifted apart. After the inner loop, "
                "every rank has to do the same; decide by step.sums, not by a rank's own loss."
            )
