"""What the training loop asks of a way to share a step among ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from everyrank.core.buffers import saved_buffers
from everyrank.core.gradients import GradientSum
from everyrank.core.ranks import Ranks
from everyrank.core.tensors import assign, is_dtensor, to_local
from everyrank.strategies import dtensor
from everyrank.strategies.muon import hidden_matrices
from everyrank.strategies.optimizers import (
    PlainState,
    built_in_optimizer,
    describe_optimizer,
    names_by_phase,
    own_rate_error,
    parameter_groups,
)
from everyrank.strategies.slices.collectives import Slicing
from everyrank.strategies.slices.layers import slice_model
from everyrank.strategies.tensor_files import StoredTensors
from everyrank.tasks.base import Loss, each_phase
from everyrank.tasks.custom import CustomTask
from everyrank.tasks.specialized import (
    ScheduledTask,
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


def _prefix(phase: str) -> str:
    """Return what the names of a phase's optimizer state begin with in a checkpoint."""
    return phase and f"{phase}:"


def _rates(optimizer: torch.optim.Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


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
        self._task, self._build_plain = train_module.task, plain_module
        self.has_unused_parameters = self._task.has_unused_parameters or bool(self._task.phases)
        is_muon = self.settings.optimizer.name == "muon"
        self._hidden_matrices = hidden_matrices(self.model) if is_muon else set()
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
        if isinstance(self.settings, CustomTask):
            self._task.run_state.model = self.model
            train_module.never_trained = self.sizes.keys() - self.trainable.keys()
        self.names_by_phase = names_by_phase(train_module, self.trainable)
        self._optimizers = {phase: self._build_optimizer() for phase in each_phase(self._task)}
        self._plain_states = {p: PlainState(o, self._updated) for p, o in self._optimizers.items()}
        self._rates_set = {phase: _rates(own) for phase, own in self._optimizers.items()}

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """That of the current phase."""
        return self._optimizers[self._task.run_state.phase]

    @property
    def is_replicated(self) -> bool:
        """Whether each rank has all of the weights and of the optimizer's state."""
        is_whole = self.settings.strategy_spec.can_gather_weights and not self.shards_weights
        return is_whole and self.ranks.tp_size == 1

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
        names = self.names_by_phase[self._task.run_state.phase]
        updated = {name: tensor for name, tensor in self._updated.items() if name in names}
        groups = parameter_groups(self.train_module, updated, self._hidden_matrices)
        own = self.train_module.task.build_optimizer(groups)
        self.own_optimizer: Record | None = None
        """The class and settings of the task's own optimizer, for the methods paragraph."""
        if own is not None:
            if isinstance(self._task, ScheduledTask):  # It was given the model's own weights.
                ours = {id(self.trainable[name]): tensor for name, tensor in updated.items()}
                for group in own.param_groups:
                    group["params"] = [ours[id(p)] for p in group["params"] if id(p) in ours]
            self._check_custom_optimizer(own)
            self.own_optimizer = describe_optimizer(own)
        optimizer = own or built_in_optimizer(groups, self.settings.optimizer)
        for group in optimizer.param_groups:
            if "initial_lr" in group and not isinstance(self._task, ScheduledTask):
                raise own_rate_error(self.settings.task)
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
        return {_prefix(p) + "optimizer": state.save() for p, state in self._plain_states.items()}

    def load_state(self, state: Record) -> None:
        """The checkpoint may be another strategy's."""
        for phase, own in self._plain_states.items():
            own.load(state.get(_prefix(phase) + "optimizer", {}))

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

    def drop_other_phases_gradients(self) -> None:
        for name in self.trainable.keys() - self.names_by_phase[self._task.run_state.phase]:
            self.trainable[name].grad = None

    @contextmanager
    def gradients_set_aside(self) -> Iterator[None]:
        gradients = [weight.grad for weight in self.trainable.values()]
        for weight in self.trainable.values():
            weight.grad = None
        yield
        for weight, gradient in zip(self.trainable.values(), gradients, strict=True):
            weight.grad = gradient

    def set_learning_rates(self, lr_for_peak: Callable[[float], float]) -> None:
        phase = self._task.run_state.phase
        if _rates(self.optimizer) != self._rates_set[phase]:
            raise own_rate_error(self.settings.task)
        for group in self.optimizer.param_groups:
            group["lr"] = lr_for_peak(group["peak_lr"])
        self._rates_set[phase] = _rates(self.optimizer)

    @torch.no_grad()
    def update(self, gradient_scale: float) -> None:
        if gradient_scale != 1:
            gradients = [to_local(p.grad) for p in self.trainable.values() if p.grad is not None]
            dtensor.scale_all(gradients, gradient_scale)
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
        for (phase, optimizer), name in product(self._optimizers.items(), self._updated):
            updated = self._updated[name]
            for key, value in optimizer.state.get(updated, {}).items():
                if isinstance(value, Tensor):
                    is_elementwise = value.shape == updated.shape and key != "step"
                    state = self._state_as_weight(name, value) if is_elementwise else value
                    yield f"{_prefix(phase)}{name}/{key}", state

    def load_optimizer_state(self, stored: StoredTensors) -> None:
        for (phase, optimizer), path in product(self._optimizers.items(), stored.shapes):
            name, _, key = path.removeprefix(_prefix(phase)).rpartition("/")
            if name not in self.trainable:  # It has been frozen since, or is another phase's.
                continue
            weight = self.trainable[name]
            fused = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
            if stored.shapes[path] == weight.shape and key != "step":
                value = self._state_as_optimized(name, stored.cut_like(path, weight))
            else:
                value = stored[path].to("cpu" if key == "step" and not fused else weight.device)
            optimizer.state[self._updated[name]][key] = value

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

    def snapshot(self, named: Named, also_here: bool = False) -> Tensors:
        """Return copies: of distributed tensors on every rank, and of others on rank 0."""
        kept = {}
        for name, tensor in named:
            self.ranks.watchdog.heartbeat()
            if is_dtensor(tensor):
                kept[name] = tensor.detach().clone()
            elif also_here or self.ranks.is_rank_zero:
                kept[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return kept

    def is_first_replica(self, tensor: Tensor) -> bool:
        """Whether this rank is the first of those that hold the same part of a tensor."""
        cut, places = dtensor.shard_coordinates(tensor), self.ranks
        return ("data" in cut or not places.dp_rank) and ("tensor" in cut or not places.tp_rank)

    def local_weights_once(self) -> list[Tensor]:
        """Return all trainable weights if they are replicated, and else each entry on one rank."""
        return self._once(self.trainable.values())

    def _once(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        is_replicated = self.is_replicated
        return [to_local(t.detach()) for t in tensors if is_replicated or self.is_first_replica(t)]

    def local_gradients_once(self) -> list[Tensor]:
        return self._once(p.grad for p in self.trainable.values() if p.grad is not None)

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
