"""`Steps`: the same weights on any number of ranks, in a user's own training loop."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import default_collate

from everyrank.core import loop_checks, replicas
from everyrank.core.buffers import BufferChanges, known_caches
from everyrank.core.distributed import all_reduce, group_size
from everyrank.core.engine import StepSum
from everyrank.core.gradients import GradientSum
from everyrank.core.ledger import Ledger
from everyrank.core.metrics import MetricSums
from everyrank.core.order import permutation
from everyrank.core.prefetch import feed
from everyrank.core.sampler import StepPlan
from everyrank.core.seeding import enable_determinism, seed_everything
from everyrank.utils.errors import TrainingError


class _MicroBatch(NamedTuple):
    slot: int
    indices: list[int]
    batch: Any


class Step:
    """One update. Iterate over it for this rank's micro-batches, and then take the step."""

    def __init__(
        self, owner: "Steps", number: int, own: list[_MicroBatch], count: int | None
    ) -> None:
        plan = owner.plan
        self._owner, self._own = owner, own
        self.number, self.epoch = number, plan.epoch_of(number)
        """Both count from 1."""
        self.ends_epoch = plan.ends_epoch(number)
        self.rows = sum(map(len, plan.micro_batches(number)))
        """Samples in the whole step, on all ranks together."""
        self.count = self.rows if count is None else count
        """The sum of `count(batch)` over the whole step; without that function, `rows`."""
        self._slot: int | None = None
        self._has_begun = False
        self._sums: dict[str, float] | None = None

    def __iter__(self) -> Iterator[Any]:
        owner, total = self._owner, self._owner.sum
        if self._has_begun:
            raise TrainingError(f"step {self.number}: its micro-batches can be run only once.")
        self._has_begun = True
        owner.begin_passes()
        for slot, indices, batch in self._own:
            self._slot = slot
            seed_everything(owner.seed, self.number, slot, "loss")
            with owner.watch.a_pass():
                yield batch
            total.collect(len(indices) / self.rows)
            owner.tally.record([(index, 0, 1) for index in indices])
        self._slot, totals = None, total.finish()
        assert totals, "only a hopeful sum can be in vain"
        total.buffers.apply(self.number, totals.buffers)
        self._sums = {name: float(value) for name, (value, _) in totals.metrics.items()}
        seed_everything(owner.seed, self.number, "update")

    def add(self, **metrics: Any) -> None:
        """Inside the inner loop, add numbers or tensors of one entry to the step's `sums`."""
        if self._slot is None:
            raise TrainingError("step.add counts for a micro-batch; call it inside the inner loop.")
        self._owner.sum.metrics.add(self._slot, metrics)

    @property
    def is_complete(self) -> bool:
        return self._sums is not None

    @property
    def sums(self) -> Mapping[str, float]:
        """What all ranks have given to `add` in this step."""
        if self._sums is None:
            raise TrainingError("step.sums needs all micro-batches; read it after the inner loop.")
        return self._sums


class Steps:
    """The steps of a run, which give the same weights under `python` and under any `torchrun`.

    Give `epochs` or `steps`. `start` is the number of steps that a restored model has already
    taken. `count` tells how many terms a batch's loss has, such as its tokens. `workers` prepare
    batches ahead. The bits depend on `micro_batch` and `threads`, and not on `workers`.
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
    ) -> None:
        loop_checks.refuse_wrapped(model)
        loop_checks.refuse_unfit(
            dataset, epochs, steps, global_batch=global_batch, micro_batch=micro_batch
        )
        self.plan = StepPlan(len(dataset), global_batch, micro_batch)
        self._last = steps or (epochs or 0) * self.plan.steps_per_epoch
        if not 0 <= start <= self._last:
            raise TrainingError(f"start is {start}, and the run has {self._last} steps.")
        self._model, self._dataset, self._collate, self._count = model, dataset, collate, count
        self.seed, self._start, self._shuffle, self._workers = seed, start, shuffle, workers
        self._order = (0, np.arange(0))

        device = next(model.parameters()).device
        enable_determinism(threads, device)
        self._group = group = replicas.join(device)
        self.rank, self.world_size = group.rank() if group else 0, group_size(group)
        shapes = [parameter.shape for parameter in model.parameters()]
        given = {"batch sizes or dataset's length": self.plan, "epochs or steps": self._last}
        given |= {"seed": seed, "start": start, "shuffle": shuffle, "model": shapes}
        if unlike := replicas.differing(given, group):
            raise TrainingError(
                f"the ranks differ in their {', '.join(unlike)}. Give every rank the same "
                "arguments and the whole dataset; Steps shares it out."
            )
        replicas.broadcast_model(model, group)
        self._trained: list[nn.Parameter] = []
        self._follow_the_model()
        self.watch, self._has_begun = loop_checks.Watch(model), False
        self.tally = Ledger(np.arange(len(dataset)), group)
        self.ledger: list[dict[str, Any]] = []
        """For each epoch so far: the samples `expected`, `used`, `missing` and `repeated`."""

    def __len__(self) -> int:
        """The steps of the whole run, those before `start` included, as a scheduler needs."""
        return self._last

    def _follow_the_model(self) -> None:
        """Make the sums, and again whenever weights have been frozen or thawed."""
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if list(map(id, trained)) == list(map(id, self._trained)):
            return
        group, slots = self._group, -(-self.plan.global_batch // self.plan.micro_batch)
        self._trained, gradients = trained, GradientSum(trained, group, slots)
        buffers = BufferChanges(self._model, group, caches=known_caches(self._model))
        self.sum = StepSum(gradients, buffers, MetricSums(slots, group, nullcontext), group)

    def begin_passes(self) -> None:
        self.watch.begin_step()
        self._follow_the_model()
        self.sum.buffers.start_from_here()
        self.sum.gradients.tiny = None  # Each step decides for itself, so `start` needs no state.
        for parameter in self._model.parameters():
            parameter.grad = None  # It holds the last step's, if the script zeroes them later.

    def _indices(self, step: int, slot: int) -> list[int]:
        epoch, size = self.plan.epoch_of(step), self.plan.rows_per_epoch
        if self._order[0] != epoch:
            order = permutation(size, self.seed, epoch) if self._shuffle else np.arange(size)
            self._order = (epoch, order)
        rows = self.plan.micro_batches(step)[slot]
        return self._order[1][rows.start : rows.stop].tolist()

    def _prepare(self, step: int, slot: int) -> _MicroBatch:
        indices, dataset = self._indices(step, slot), self._dataset
        seed_everything(self.seed, step, slot, "prepare")
        all_at_once = getattr(dataset, "__getitems__", None)
        samples = all_at_once(indices) if all_at_once else [dataset[index] for index in indices]
        return _MicroBatch(slot, indices, self._collate(samples))

    def __iter__(self) -> Generator[Step, None, None]:
        if self._has_begun:
            raise TrainingError(
                "these steps have been run, and would repeat their order and their random draws. "
                "Give Steps all the epochs, and iterate over it once."
            )
        self._has_begun = True
        numbers, plan = range(self._start + 1, self._last + 1), self.plan
        mine = (self.rank, self.world_size)
        places = ((number, slot) for number in numbers for slot in plan.own_slots(number, *mine))
        prepared = feed(self._prepare, places, self._workers, len(plan.own_slots(1, *mine)))
        first = self._start + 1
        with (
            closing(prepared),
            self._model.register_forward_pre_hook(loop_checks.refuse_ddp_in_passes),
            register_optimizer_step_pre_hook(self.watch.before_update),
        ):
            for number in numbers:
                own = [next(prepared) for _ in plan.own_slots(number, *mine)]
                step = Step(self, number, own, self._count_all(own))
                seed_everything(self.seed, number, "step")
                yield step
                if not step.is_complete:
                    raise TrainingError(
                        f"step {number}: the inner loop was left early or not entered, so samples "
                        "would go unused. Let `for batch in step` run to its end on every rank."
                    )
                if step.ends_epoch or number == self._last:
                    self._close_epoch(first, number)
                    first = number + 1

    def _count_all(self, own: list[_MicroBatch]) -> int | None:
        if self._count is None:
            return None
        here = sum(int(self._count(micro.batch)) for micro in own)
        return int(all_reduce(torch.tensor(here), self._group))

    def _close_epoch(self, first: int, last: int) -> None:
        plan, epoch = self.plan, self.plan.epoch_of(last)
        rows = slice(plan.micro_batches(first)[0].start, plan.micro_batches(last)[-1].stop)
        due = np.arange(plan.rows_per_epoch)
        if self._shuffle and len(due[rows]) < len(due):
            due = permutation(len(due), self.seed, epoch)
        due = due[rows]
        found = self.tally.close_epoch([(due, np.zeros_like(due), np.ones_like(due))])
        self.ledger.append({"epoch": epoch} | found)
        if found["missing"] or found["repeated"]:
            raise TrainingError(
                f"epoch {epoch}: {found['missing']:,} samples were missed and "
                f"{found['repeated']:,} repeated, so these weights cannot be trusted."
            )
        if self.world_size > 1 and replicas.differing(
            {"weights": replicas.weights_hash(self._model)}, self._group
        ):
            raise TrainingError(
                f"epoch {epoch}: the ranks' weights have drifted apart. After the inner loop, "
                "every rank has to do the same; decide by step.sums, not by a rank's own loss."
            )
