"""`exact`: gradients added as integers, so that the sum does not depend on the ranks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability

from everyrank.core.buckets import Bucket
from everyrank.core.gradients import GradientSum
from everyrank.strategies.alignment import PaddedShard
from everyrank.strategies.base import Strategy, Tensors
from everyrank.strategies.dtensor import shard_coordinates
from everyrank.tasks.base import Loss
from everyrank.tasks.specialized import may_have_no_signal
from everyrank.utils.errors import StudyError
from everyrank.utils.storage import Record

# What a custom task may build when weights are sharded. The built-in ones are in `OPTIMIZERS`.
_ELEMENTWISE = (
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "NAdam",
    "RAdam",
    "RMSprop",
    "SGD",
)


class Exact(Strategy):
    needs_equal_micro_batches = False

    def distribute(self) -> None:
        self._build_gradient_sum(self.model.parameters())

    def _build_gradient_sum(
        self, parameters: Iterable[nn.Parameter], extra_buckets: Sequence[Bucket] = ()
    ) -> None:
        ranks, micro_batches = self.ranks, self.settings.micro_batches
        self.gradient_sum = GradientSum(
            parameters,
            ranks.dp_group,
            micro_batches,
            waiting=ranks.waiting,
            extra_buckets=extra_buckets,
        )
        # Inductor widens floats one by one under AVX2, and is then no faster than NumPy.
        is_faster = ranks.device.type == "cuda" or get_cpu_capability() == "AVX512"
        self.gradient_sum.compiled = self.settings.compile and is_faster
        if may_have_no_signal(self.train_module.task):
            self.gradient_sum.tiny = False

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.train_module(batch)
        (loss.total * weight).backward()
        return loss

    def _tensors_to_optimize(self) -> Tensors:
        self._padded = {
            name: PaddedShard(weight, without_tail=name in self.sliced)
            for name, weight in self.trainable.items()
            if name in self.sliced or "data" in shard_coordinates(weight)
            if name not in self._hidden_matrices
        }
        return self.trainable | {name: shard.values for name, shard in self._padded.items()}

    def _check_custom_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._padded and type(optimizer) not in [getattr(torch.optim, n) for n in _ELEMENTWISE]:
            key = "shard_weights" if self.shards_weights else "tensor_slices"
            raise StudyError(
                f"{type(optimizer).__name__} may look at a whole weight, and with {key} it "
                f"would see a part. Remove {key}, or use torch's {', '.join(_ELEMENTWISE)}."
            )

    def _step(self) -> None:
        for shard in self._padded.values():
            shard.open()
        self.optimizer.step()
        for shard in self._padded.values():
            shard.close()

    def _state_as_weight(self, name: str, state: Tensor) -> Tensor:
        return self._padded[name].unpadded(state) if name in self._padded else state

    def _state_as_optimized(self, name: str, state: Tensor) -> Tensor:
        return self._padded[name].padded(state) if name in self._padded else state

    def state(self) -> Record:
        return super().state() | {"tiny_gradients": self.gradient_sum.tiny}

    def load_state(self, state: Record) -> None:
        super().load_state(state)
        self.gradient_sum.tiny = state.get("tiny_gradients", False)
