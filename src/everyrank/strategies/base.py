"""What the training loop asks of a way to share a step among ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from everyrank.core.buffers import saved_buffers
from everyrank.core.gradients import GradientSum
from everyrank.core.ranks import Ranks
from everyrank.core.tensors import assign, is_dtensor, to_local
from everyrank.strategies import dtensor
from everyrank.strategies.optimizers import (
    PlainState,
    built_in_optimizer,
    describe_optimizer,
    parameter_groups,
)
from everyrank.strategies.slices.collectives import Slicing
from everyrank.strategies.slices.layers import slice_model
from everyrank.strategies.tensor_files import StoredTensors
from everyrank.tasks.base import Loss
from everyrank.tasks.specialized import (
    generates,
    saves_frozen_weights,
)
from everyrank.tasks.train_module import TrainModule
from everyrank.utils.errors import StudyError
from everyrank.utils.storage import Record

Tensors = dict[str, Tensor]
Named = Iterable[tuple[str, Tensor]]
# A whole copy of sharded weights stays on a GPU between its uses, up to this share of the memory.
_ROOM_FOR_A_COPY = 0.15


class Strategy(ABC):
    """Owns the distributed model and its optimizer.

    Methods named `full_*` are collectives: every rank calls them, and rank 0 gets the result.
    """

    needs_equal_micro_batches = True
    """Whether all ranks have to run equally many micro-batches."""
    shards_weights = False
    init_on_cpu = False
    """Whether it takes the model on the CPU, and needs no collective to shard it."""

    def __init__(
        self, train_module: TrainModule, ranks: Ranks, plain_module: Callable[[], TrainModule]
    ) -> None:
        self.train_module, self.model, self.ranks = train_module, train_module.model, ranks
        self.settings = train_module.task.settings
        self._build_plain = plain_module
        self._copy: TrainModule | None = None
        self.sizes = {name: p.numel() for name, p in self.model.named_parameters()}
        self.gradient_sum = GradientSum((), None, 1)
        """It stays empty under strategies that add up the gradients themselves."""
        self.slicing: Slicing | None = None
        self.sliced: dict[str, int] = {}
        """With `tensor_slices`: the dimension along which each such weight is cut."""
        if ranks.tp_size > 1 or self.settings.tensor_slices:
            self._split_layers()
        if self.settings.compile:
            from everyrank.strategies.compilation import compile_blocks

            compile_blocks(train_module)
        self.distribute()
        self.trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self._updated = self._tensors_to_optimize()
        self.optimizer = self._build_optimizer()
        self._plain_state = PlainState(self.optimizer, self._updated)

    def _split_layers(self) -> None:
        plan = self.train_module.task.tensor_parallel_plan()
        mesh = self.ranks.mesh["tensor"] if self.ranks.tp_size > 1 else None
        if count := self.train_module.task.slice_count():
            self.slicing = Slicing(count, self.ranks.tp_group)
            self.sliced = slice_model(self.model, plan, self.slicing, mesh)
        else:
            from torch.distributed.tensor.parallel import parallelize_module

            # Every rank has built the same weights, so each cuts its part from its own copy.
            parallelize_module(self.model, mesh, plan, src_data_rank=None)
        if not (self.sliced or any(map(is_dtensor, self.model.parameters()))):
            raise StudyError(
                f"{self.settings.task}: tensor_parallel_plan splits no weight. Name some of the "
                f"submodules {', '.join(name for name, _ in self.model.named_children())}."
            )

    def plain_module(self) -> TrainModule:
        """Build an undistributed model, for the checks. It is sliced only if dropout needs that."""
        plain = self._build_plain()
        if self.slicing and self.slicing.has_drawn:
            alone = Slicing(self.slicing.count, None)
            slice_model(plain.model, plain.task.tensor_parallel_plan(), alone, None)
        return plain

    def _tensors_to_optimize(self) -> Tensors:
        """Return the tensor that the optimizer gets for each trainable weight."""
        return dict(self.trainable)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        groups = parameter_groups(self.train_module, self._updated)
        own = self.train_module.task.build_optimizer(groups)
        self.own_optimizer: Record | None = None
        """The class and settings of the task's own optimizer, for the methods paragraph."""
        if own is not None:
            self._check_custom_optimizer(own)
            self.own_optimizer = describe_optimizer(own)
        optimizer = own or built_in_optimizer(groups, self.settings.optimizer)
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
        return optimizer

    def _check_custom_optimizer(self, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Raise `StudyError` if this strategy cannot run it."""

    @abstractmethod
    def distribute(self) -> None:
        """Spread the model over the data-parallel ranks."""

    @abstractmethod
    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        """Add the gradient of `weight` times the loss. `last` marks a rank's last micro-batch."""

    def finish_gradients(self) -> None:  # noqa: B027
        """After this and `gradient_sum`, each `grad` has to hold the sum over all ranks' passes."""

    def state(self) -> Record:
        """Return what a checkpoint has to hold beside the tensors."""
        return {"optimizer": self._plain_state.save()}

    def load_state(self, state: Record) -> None:
        """The checkpoint may be another strategy's."""
        self._plain_state.load(state.get("optimizer", {}))

    def _measure(self, local: Tensors) -> Tensor:
        """Return a row for each tensor: its norm, or the norms of its slices, and then zeros."""
        if not self.slicing:
            return dtensor.norms_of(list(local.values()))[:, None]
        width, pieces, places = len(self.slicing.local), list[Tensor](), list[int]()
        for row, (name, tensor) in enumerate(local.items()):
            cut = tensor.chunk(width, self.sliced[name]) if name in self.sliced else (tensor,)
            pieces += [piece.contiguous() for piece in cut]
            places += range(row * width, row * width + len(cut))
        norms = torch.zeros(len(local) * width, dtype=torch.float64)
        norms[places] = dtensor.norms_of(pieces).cpu()
        return norms.view(len(local), width)

    def _norms(self, gradients: Tensors) -> Tensor:
        return self._measure({name: to_local(gradient) for name, gradient in gradients.items()})

    def gradient_norm(self) -> float:
        """Return the whole gradient's norm, to the bit the same at any data-parallel size."""
        gradients = {name: p.grad for name, p in self.trainable.items() if p.grad is not None}
        norms = self._norms(gradients).cpu()
        if self.ranks.tp_rank:  # Of replicas, one counts.
            is_split = ["tensor" in dtensor.shard_coordinates(g) for g in gradients.values()]
            norms *= torch.tensor(is_split)[:, None]
        found = self._gather_norms(norms.flatten()).tolist()
        return math.hypot(*(sorted(filter(None, found)) if self.slicing else found))

    def _gather_norms(self, norms: Tensor) -> Tensor:
        ranks = self.ranks
        return ranks.all_gather(norms, ranks.tp_group)

    @torch.no_grad()
    def update(self, lr_for_peak: Callable[[float], float], gradient_scale: float) -> None:
        if gradient_scale != 1:
            gradients = [to_local(p.grad) for p in self.trainable.values() if p.grad is not None]
            dtensor.scale_all(gradients, gradient_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = lr_for_peak(group["peak_lr"])
        self._step()
        for parameter in self.trainable.values():
            parameter.grad = None

    def _step(self) -> None:
        self.optimizer.step()

    def _readable(self, named: Named) -> Named:
        """Yield each tensor whole, or as a distributed one."""
        return named

    def weights(self) -> Named:
        """Yield a state dict for the plain model. A tied weight stands under each of its names."""
        train_module = self.train_module
        everything, also = saves_frozen_weights(train_module.task), train_module.frozen_by_settings
        named = self.model.named_parameters(remove_duplicate=False)
        saved = ((n, p) for n, p in named if everything or p.requires_grad or n in also)
        yield from self._readable(saved)
        yield from saved_buffers(self.model).items()

    def _writable(self, tensor: Tensor) -> AbstractContextManager[object]:
        return nullcontext()

    @torch.no_grad()
    def assign_weights(self, snapshot: Tensors) -> None:
        """Put a `snapshot` of `weights` into the model. Every rank has to call this."""
        live = dict(self.model.named_parameters(remove_duplicate=False)) | saved_buffers(self.model)
        for name in self.ranks.on_rank_zero(lambda: list(snapshot)):
            self.ranks.watchdog.heartbeat()
            if is_dtensor(live[name]):
                assign(to_local(live[name]), to_local(snapshot[name]))
            else:
                values = self.ranks.on_rank_zero(partial(snapshot.__getitem__, name))
                with self._writable(live[name]):
                    assign(live[name], values.to(live[name].device))

    def optimizer_state(self) -> Named:
        for name, updated in self._updated.items():
            for key, value in self.optimizer.state.get(updated, {}).items():
                if isinstance(value, Tensor):
                    is_elementwise = value.shape == updated.shape and key != "step"
                    yield (
                        f"{name}/{key}",
                        self._state_as_weight(name, value) if is_elementwise else value,
                    )

    def load_optimizer_state(self, stored: StoredTensors) -> None:
        fused = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
        for path, shape in stored.shapes.items():
            name, _, key = path.rpartition("/")
            if name not in self.trainable:  # It has been frozen since.
                continue
            weight = self.trainable[name]
            if shape == weight.shape and key != "step":
                value = self._state_as_optimized(name, stored.cut_like(path, weight))
            else:
                value = stored[path].to("cpu" if key == "step" and not fused else weight.device)
            self.optimizer.state[self._updated[name]][key] = value

    def _state_as_weight(self, name: str, state: Tensor) -> Tensor:
        """Lay out the optimizer's state for a weight as that weight is."""
        return state

    def _state_as_optimized(self, name: str, state: Tensor) -> Tensor:
        return state

    def gathered(self, named: Named) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors, one at a time. Every rank has to take part."""
        for name, tensor in named:
            self.ranks.watchdog.heartbeat()
            yield name, dtensor.full_tensor(tensor.detach())

    def snapshot(self, named: Named) -> Tensors:
        """Return copies: of distributed tensors on every rank, and of others on rank 0."""
        kept = {}
        for name, tensor in named:
            self.ranks.watchdog.heartbeat()
            if is_dtensor(tensor):
                kept[name] = tensor.detach().clone()
            elif self.ranks.is_rank_zero:
                kept[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return kept

    def is_first_replica(self, tensor: Tensor) -> bool:
        """Whether this rank is the first of those that hold the same part of a tensor."""
        cut, places = dtensor.shard_coordinates(tensor), self.ranks
        return ("data" in cut or not places.dp_rank) and ("tensor" in cut or not places.tp_rank)

    def local_weights_once(self) -> list[Tensor]:
        """Return parts of the trainable weights, so that each entry is on exactly one rank."""
        return [to_local(p.detach()) for p in self.trainable.values() if self.is_first_replica(p)]

    def local_gradients_once(self) -> list[Tensor]:
        gradients = (p.grad for p in self.trainable.values() if p.grad is not None)
        return [to_local(gradient) for gradient in gradients if self.is_first_replica(gradient)]

    def full_state_dict(self) -> Tensors:
        return self.snapshot(self.gathered(self.weights()))

    def full_gradients(self) -> Tensors:
        gradients = ((n, p.grad) for n, p in self.trainable.items() if p.grad is not None)
        return self.snapshot(self.gathered(gradients))

    @contextmanager
    def eval_mode(self) -> Iterator[TrainModule]:
        """Yield the model in evaluation mode. Every rank has to enter this.

        Ranks generate for different lengths of time, and sharded weights would make them wait for
        passes that never come. So a task that generates gets a whole copy.
        """
        if not (self.shards_weights and generates(self.train_module.task)):
            yield self.train_module.eval()
            self.train_module.train()
            return
        copy = self._copy = self._copy or self.plain_module().eval()
        device = self.ranks.device
        own = copy.to(device).model.state_dict()
        for name, tensor in self.gathered(self.weights()):
            own[name].copy_(tensor)
        yield copy
        if device.type == "cuda":
            room = _ROOM_FOR_A_COPY * torch.cuda.get_device_properties(device).total_memory
            if sum(tensor.nbytes for tensor in own.values()) > room:
                copy.cpu()

    def local_shards(self) -> dict[str, tuple[Tensor, dict[str, int]]]:
        """Return what this rank holds of each weight and buffer, and which part that is."""
        named = dict(self.model.named_parameters()) | saved_buffers(self.model)
        return {
            name: (to_local(tensor).detach(), dtensor.shard_coordinates(tensor))
            for name, tensor in named.items()
        }

    def describe_parameters(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "global_shape": list(parameter.shape),
                "local_shape": list(to_local(parameter).shape),
                "placement": dtensor.placement(parameter),
            }
            for name, parameter in self.model.named_parameters()
        ]
