"""What the training loop asks of a way to share a step among ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from everyrank.errors import StudyError
from everyrank.exact.tensors import as_real, is_distributed, local_part
from everyrank.parallel import tensors
from everyrank.parallel.optimizers import build_optimizer
from everyrank.parallel.ranks import Ranks
from everyrank.storage import Record
from everyrank.tasks.base import Loss
from everyrank.tasks.objective import Objective

Tensors = dict[str, Tensor]


class Strategy(ABC):
    """Owns the distributed model and its optimizer.

    Methods named `whole_*` are collectives: every rank calls them, and the leader gets the result.
    """

    in_lockstep = True
    """Whether all ranks have to run equally many passes."""
    shards_weights = False

    def __init__(
        self, objective: Objective, ranks: Ranks, plain_objective: Callable[[], Objective]
    ) -> None:
        self.objective, self.model, self.ranks = objective, objective.model, ranks
        self.settings = objective.task.settings
        self.plain_objective = plain_objective
        self._copy: Objective | None = None
        self.sizes = {name: p.numel() for name, p in self.model.named_parameters()}
        if ranks.tensor_size > 1:
            self._split_layers()
        self.distribute()
        self.trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = self._build_optimizer()

    def _split_layers(self) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        plan = self.objective.task.tensor_parallel_plan()
        # Every rank has built the same weights, so each cuts its part from its own copy.
        parallelize_module(self.model, self.ranks.mesh["tensor"], plan, src_data_rank=None)
        if not any(map(is_distributed, self.model.parameters())):
            raise StudyError(
                f"{self.settings.task}: tensor_parallel_plan splits no weight. Name some of the "
                f"submodules {', '.join(name for name, _ in self.model.named_children())}."
            )

    def _build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.trainable.values(), self.settings.optimizer)

    @abstractmethod
    def distribute(self) -> None:
        """Spread the model over the data-parallel ranks."""

    @abstractmethod
    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        """Add the gradient of `weight` times the loss. `last` marks this rank's last pass."""

    @abstractmethod
    def finish_gradients(self) -> None:
        """Leave in each parameter's `grad` the sum over all ranks' passes."""

    def state(self) -> Record:
        """Return what a checkpoint has to hold beside the weights and the optimizer."""
        return {}

    def load_state(self, state: Record) -> None:  # noqa: B027
        """The checkpoint may be another strategy's."""

    def gradient_norm(self) -> float:
        """Return the whole gradient's norm, to the bit the same at any data-parallel size."""
        ranks, counted = self.ranks, []
        for gradient in (p.grad for p in self.trainable.values() if p.grad is not None):
            cut = tensors.part_number(gradient)
            if "tensor" in cut or ranks.tensor_rank == 0:  # Of replicas, one counts.
                part = as_real(local_part(gradient))
                counted.append(torch.linalg.vector_norm(part, dtype=torch.float64))
        norms = torch.stack(counted).tolist() if counted else []
        if ranks.tensor_size > 1 or self.shards_weights:
            holders = ranks.size if self.shards_weights else ranks.tensor_size
            norms = [norm for part in ranks.gather(norms)[:holders] for norm in part]
        return math.hypot(*norms)

    @torch.no_grad()
    def update(self, learning_rate: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            for parameter in self.trainable.values():
                if parameter.grad is not None:
                    local_part(parameter.grad).mul_(gradient_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _gathered(self, named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensors.whole(tensor.detach())) for name, tensor in named)

    def _at_leader(self, named: Iterable[tuple[str, Tensor]]) -> Tensors:
        kept = {}
        for name, tensor in named:
            self.ranks.watchdog.beat()
            if self.ranks.leads:
                kept[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return kept

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        everything = self.objective.task.saves_frozen_weights
        named = self.model.named_parameters(remove_duplicate=False)
        yield from self._gathered((n, p) for n, p in named if everything or p.requires_grad)
        yield from tensors.saved_buffers(self.model).items()

    def whole_weights(self) -> Tensors:
        """Return a state dict for the plain model. A tied weight stands under each of its names."""
        return self._at_leader(self._weights())

    def whole_unsaved_buffers(self, buffers: Tensors) -> Tensors:
        """Return those that a state dict leaves out, under the objective's names for them."""
        saved = tensors.saved_buffers(self.model)
        return self._at_leader((f"model.{n}", b) for n, b in buffers.items() if n not in saved)

    def whole_gradients(self) -> Tensors:
        gradients = ((n, p.grad) for n, p in self.trainable.items() if p.grad is not None)
        return self._at_leader(self._gathered(gradients))

    def whole_optimizer_state(self) -> Tensors:
        state = (
            (f"{name}/{key}", value)
            for name, parameter in self.trainable.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        )
        return self._at_leader(self._gathered(state))

    @contextmanager
    def inferring(self) -> Iterator[Objective]:
        """Lend the model in evaluation mode. Every rank has to enter this.

        Ranks generate for different lengths of time, and sharded weights would make them wait for
        passes that never come. So a task that generates gets a whole copy, on the device only here.
        """
        if not (self.shards_weights and self.objective.task.generates):
            yield self.objective.eval()
            self.objective.train()
            return
        copy = self._copy = self._copy or self.plain_objective().eval()
        own = copy.to(self.ranks.device).model.state_dict()
        for name, tensor in self._weights():
            own[name].copy_(tensor)
        yield copy
        copy.cpu()

    def load_optimizer_state(self, state: Tensors) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            parameter = self.trainable[name]
            like = local_part(parameter) if key == "step" else parameter
            self.optimizer.state[parameter][key] = tensors.from_whole(value, like)

    def local_parts(self) -> dict[str, tuple[Tensor, dict[str, int]]]:
        """Return what this rank holds of each weight and buffer, and which part that is."""
        named = dict(self.model.named_parameters()) | tensors.saved_buffers(self.model)
        return {
            name: (local_part(tensor).detach(), tensors.part_number(tensor))
            for name, tensor in named.items()
        }

    def describe_parameters(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "global_shape": list(parameter.shape),
                "local_shape": list(local_part(parameter).shape),
                "placement": tensors.placement(parameter),
            }
            for name, parameter in self.model.named_parameters()
        ]
