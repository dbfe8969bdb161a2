"""Attention over packed rows that computes little more than the scores that count.

torch's CPU kernel scores every pair of a row's tokens and then masks more than half of them. Here
a block of queries meets only the keys from the start of its piece to its own end.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IN_BLOCKS = "in_blocks"
ROW_LENGTHS = range(256, 1024 + 1)
"""Shorter rows gain nothing. In longer ones, the weights kept for the backward pass grow large."""
_BLOCK = 64


def _blocks(positions: Tensor) -> list[tuple[slice, slice]]:
    """Return the queries and the keys of each block, as places in all rows laid end to end."""
    starts = (positions.flatten() == 0).nonzero()[:, 0].tolist()
    return [
        (slice(first, last), slice(start, last))
        for start, stop in itertools.pairwise([*starts, positions.numel()])
        for first, last in itertools.pairwise([*range(start, stop, _BLOCK), stop])
    ]


class _Attention(torch.autograd.Function):
    """Takes and returns tensors of tokens x heads x features.

    Autograd would give every block's slice a gradient as large as the whole tensor.
    """

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Any) -> Tensor:
        query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
        future = query.new_full((_BLOCK, _BLOCK), -torch.inf).triu(1)
        weights, outputs = [], []
        for queries, keys in blocks:
            scores, size = query[:, queries].bmm(key[:, keys].mT), queries.stop - queries.start
            scores[:, :, -size:].add_(future[:size, :size])
            weights.append(scores.softmax(dim=-1))
            outputs.append(weights[-1].bmm(value[:, keys]).transpose(0, 1))
        context.blocks = blocks
        context.save_for_backward(query, key, value, *weights)
        return torch.cat(outputs)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = context.saved_tensors
        upstream = upstream.transpose(0, 1)
        of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
        for (queries, keys), weight in zip(context.blocks, weights, strict=True):
            of_weight = upstream[:, queries].bmm(value[:, keys].mT)
            of_scores = torch.ops.aten._softmax_backward_data(of_weight, weight, -1, weight.dtype)
            of_query[:, queries] = of_scores.bmm(key[:, keys])
            of_key[:, keys].baddbmm_(of_scores.mT, query[:, queries])
            of_value[:, keys].baddbmm_(weight.mT, upstream[:, queries])
        return *(gradient.transpose(0, 1) for gradient in (of_query, of_key, of_value)), None


def attend_in_blocks(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float,
    position_ids: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers. A piece starts wherever the position is 0."""
    rows, heads, length, features = query.shape
    flat = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query * scaling, key, value))
    output = _Attention.apply(*flat, _blocks(position_ids.expand(rows, length)))
    return output.view(rows, length, heads, features), None


AttentionInterface.register(IN_BLOCKS, attend_in_blocks)
