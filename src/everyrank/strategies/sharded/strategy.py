"""`exact` with `shard_weights`: FSDP2 gathers the weights, and gradients are added as integers."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from everyrank.core.tensors import is_dtensor
from everyrank.strategies import dtensor
from everyrank.strategies.alignment import Layout
from everyrank.strategies.base import Tensors
from everyrank.strategies.blocks import blocks_of
from everyrank.strategies.exact import Exact
from everyrank.strategies.sharded.execution_order import (
    ExecutionOrderCheck,
    blockwise_sharding_error,
)
from everyrank.strategies.sharded.reduce_scatter import ShardedBucket, unsharded_norms
from everyrank.tasks.base import Loss
from everyrank.utils.errors import describe

_NOT_GATHERED = ("mixed torch.Tensor and DTensor", "storage of size 0")


class _HiddenArguments:
    """A unit's arguments, where FSDP does not look."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.content = (args, kwargs)


def _unshardable(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights that FSDP refuses: scalars, complex ones, and any of a second type."""
    real = [p for p in model.parameters() if p.ndim and not p.is_complex()]
    sizes = Counter[torch.dtype]()
    for parameter in real:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return set(model.parameters()) - {p for p in real if p.dtype == usual or not p.requires_grad}


def _is_sharded(tensor: Tensor) -> bool:
    return "data" in dtensor.shard_coordinates(tensor)


class ExactSharded(Exact):
    """FSDP would route each unit's inputs through a node of its own, to learn when the backward
    pass has left the unit. That changes the order in which an input's gradients are added. So it
    gets a marker in their place, which autograd reaches at the same moment, since it runs nodes
    in the reverse order of their making.
    """

    needs_equal_micro_batches = shards_weights = init_on_cpu = True

    def distribute(self) -> None:
        whole = _unshardable(self.model)
        for parameter in (p for p in whole if not is_dtensor(p)):
            parameter.data = parameter.data.to(self.ranks.device)
        self._markers: list[Tensor] = []
        self._layouts: dict[nn.Module, dict[str, Layout]] = {}
        self._entered: set[nn.Module] = set()
        self._buckets: dict[nn.Module, tuple[list[str], ShardedBucket]] = {}
        self._units: list[Any] = [
            *blocks_of(self.train_module),
            self.train_module,
        ]
        self._execution_order = ExecutionOrderCheck(self._units, self.ranks)
        for unit in self._units:
            self._shard(unit, whole)
        buckets = [bucket for _, bucket in self._buckets.values()]
        self._build_gradient_sum(
            (p for p in self.model.parameters() if not _is_sharded(p)), buckets
        )

    def _shard(self, unit: nn.Module, whole: set[nn.Parameter]) -> None:
        own = [(n, p) for n, p in unit.named_parameters() if p not in whole and not _is_sharded(p)]
        self._layouts[unit] = {
            n: Layout(p, self.ranks.device) for n, p in own if Layout.may_matter(p)
        }
        unit.register_forward_pre_hook(self._restore_arguments, prepend=True, with_kwargs=True)
        sharded: Any = fully_shard(
            unit, mesh=self.ranks.mesh["data"], reshard_after_forward=True, ignored_params=whole
        )
        unit.register_forward_pre_hook(self._hide_arguments, prepend=True, with_kwargs=True)
        sharded.set_requires_gradient_sync(False)
        if names := [name for name, parameter in own if parameter.requires_grad]:
            parts = [unit.get_parameter(name) for name in names]
            bucket = ShardedBucket(parts, self.settings.micro_batches, self.ranks)
            self._buckets[unit] = (names, bucket)

    def _hide_arguments(self, unit: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._execution_order.enter(unit)
        marker = torch.empty((), device=self.ranks.device, requires_grad=True)
        return (_HiddenArguments(args, kwargs), marker), {}

    def _restore_arguments(self, unit: nn.Module, args: Any, _: Any) -> tuple[Any, Any]:
        hidden, marker = args
        for name, layout in self._layouts[unit].items():
            layout.restore(unit.get_parameter(name))
        is_marked = marker.grad_fn is not None and unit is not self.train_module
        if is_marked:
            self._markers.append(marker)
        if unit in self._buckets:
            names, bucket = self._buckets[unit]
            # FSDP puts the whole weights in the place of the shards during a pass.
            bucket.holders = [unit.get_parameter(name) for name in names]
            # A unit may run several times. Its gradients are complete once the first is undone.
            if is_marked and unit not in self._entered:
                marker.register_hook(partial(self._collect, bucket))
        self._entered.add(unit)
        return hidden.content

    def _collect(self, bucket: ShardedBucket, _: Tensor) -> None:
        self.gradient_sum.collect_bucket(bucket)

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        self._markers.clear()
        self._entered.clear()
        try:
            with self._execution_order.forward():
                loss: Loss = self.train_module(batch)
            torch.autograd.backward([loss.total * weight, *self._markers])
        except RuntimeError as error:
            if len(self._units) == 1 or not any(sign in str(error) for sign in _NOT_GATHERED):
                raise
            cause = f"it uses a block's weights outside that block's call ({describe(error)})"
            raise blockwise_sharding_error(cause) from error
        for unit in self._units:
            unit.reshard()  # One that was recomputed may be left whole, and would miss the update.
        self.gradient_sum.collect_the_rest()
        if any(w.grad is not None for _, b in self._buckets.values() for w in b.holders):
            raise blockwise_sharding_error("a block got gradients after its own had been sent")
        return loss

    def _norms(self, gradients: Tensors) -> Tensor:
        sharded = {name: gradient for name, gradient in gradients.items() if _is_sharded(gradient)}
        is_sharded = torch.tensor([name in sharded for name in gradients], dtype=torch.bool)
        others = super()._norms({n: g for n, g in gradients.items() if n not in sharded}).cpu()
        norms = others.new_zeros(len(gradients), others.shape[1])
        norms[is_sharded] = unsharded_norms(sharded, self.ranks, self._measure)
        norms[~is_sharded] = others
        return norms
