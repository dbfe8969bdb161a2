"""Moves a split layer's tensors between its slices, in an order that the ranks do not change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank.core.distributed import Group, group_size, to_comm_device

Node = tuple[int, int]
"""A node of the tree, as the first of its slices and the one after its last."""


def _children(node: Node) -> tuple[Node, Node]:
    middle = (node[0] + node[1]) // 2
    return (node[0], middle), (middle, node[1])


def _largest_nodes_in(slices: range, node: Node) -> list[Node]:
    if node[0] >= slices.stop or node[1] <= slices.start:
        return []
    if slices.start <= node[0] and node[1] <= slices.stop:
        return [node]
    return [found for child in _children(node) for found in _largest_nodes_in(slices, child)]


def _sum_of(node: Node, known: dict[Node, Tensor]) -> Tensor:
    if node in known:
        return known[node]
    left, right = _children(node)
    return _sum_of(left, known) + _sum_of(right, known)


@dataclass
class Slicing:
    """`count` slices, of which each rank of the tensor-parallel `group` has a consecutive run."""

    count: int
    group: Group
    has_drawn: bool = False
    """Whether a slice has drawn random numbers, as dropout inside attention does."""

    def of_rank(self, rank: int) -> range:
        each = self.count // group_size(self.group)
        return range(rank * each, (rank + 1) * each)

    @property
    def local(self) -> range:
        return self.of_rank(self.group.rank() if self.group else 0)

    def _all_gather(self, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        if group_size(self.group) == 1:
            return [tensors]
        sent = to_comm_device(torch.stack(list(tensors)), self.group)
        received = [torch.empty_like(sent) for _ in range(group_size(self.group))]
        dist.all_gather(received, sent, group=self.group)
        return [stack.to(tensors[0].device).unbind() for stack in received]

    def tree_sum(self, parts: Sequence[Tensor]) -> Tensor:
        """Add all ranks' parts in one fixed tree. Each rank first adds the subtrees that it has."""
        root, ranks = (0, self.count), range(group_size(self.group))
        leaves = {(n, n + 1): part.contiguous() for n, part in zip(self.local, parts, strict=True)}
        nodes = [_largest_nodes_in(self.of_rank(rank), root) for rank in ranks]
        sums = [_sum_of(node, leaves) for node in _largest_nodes_in(self.local, root)]
        padded = sums + sums[:1] * (max(map(len, nodes)) - len(sums))
        received = zip(nodes, self._all_gather(padded), strict=True)
        return _sum_of(root, {n: t for pair in received for n, t in zip(*pair, strict=False)})

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part for of_rank in self._all_gather(parts) for part in of_rank], dim=-1)

    def local_features(self, whole: Tensor) -> tuple[Tensor, ...]:
        parts = whole.chunk(self.count, dim=-1)[self.local.start : self.local.stop]
        return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)


class CopyToSlices(torch.autograd.Function):
    """Megatron-LM's `f`: every slice reads the tensor, and their gradients are summed."""

    @staticmethod
    def forward(context: Any, slicing: Slicing, whole: Tensor) -> tuple[Tensor, ...]:
        context.slicing = slicing
        return tuple(whole.view_as(whole) for _ in slicing.local)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, context.slicing.tree_sum(gradients)


class SumOfSlices(torch.autograd.Function):
    """Megatron-LM's `g`: the slices' outputs are summed, and each gets the whole gradient."""

    @staticmethod
    def forward(context: Any, slicing: Slicing, *parts: Tensor) -> Tensor:
        context.parts = len(parts)
        return slicing.tree_sum(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[gradient] * context.parts


class GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, slicing: Slicing, *parts: Tensor) -> Tensor:
        context.slicing = slicing
        return slicing.concatenate(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.slicing.local_features(gradient)


class SplitFeatures(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, slicing: Slicing, whole: Tensor) -> tuple[Tensor, ...]:
        context.slicing = slicing
        return slicing.local_features(whole)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, context.slicing.concatenate(gradients)
