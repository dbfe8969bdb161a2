"""Adds a sharded unit's gradients as integers, each entry on the rank that owns it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from everyrank.core.buckets import Bucket
from everyrank.core.distributed import to_comm_device
from everyrank.core.ranks import Ranks
from everyrank.core.tensors import to_local
from everyrank.strategies.dtensor import unsharded_shape


def _part_size(shape: torch.Size, parts: int) -> int:
    """FSDP gives each rank equally many rows, until they run out."""
    return -(-shape[0] // parts) * shape[1:].numel()


def _all_to_all(sent: Tensor, ranks: Ranks, to_each: Any = None, from_each: Any = None) -> Tensor:
    if ranks.dp_size == 1:
        return sent
    with ranks.waiting():
        out = to_comm_device(sent, ranks.dp_group)
        received = out.new_empty(sum(from_each) if from_each else out.shape)
        dist.all_to_all_single(received, out, from_each, to_each, group=ranks.dp_group)
        return received.to(sent.device)


class ShardedBucket(Bucket):
    """After each backward pass, an all-to-all gives each rank all ranks' terms for its shard."""

    def __init__(self, parameters: list[nn.Parameter], micro_batches: int, ranks: Ranks) -> None:
        self._ranks, self._shapes = ranks, list(map(unsharded_shape, parameters))
        self._part_sizes = [_part_size(shape, ranks.dp_size) for shape in self._shapes]
        super().__init__(parameters, micro_batches, None, ranks.waiting)

    def pop_terms(self) -> Iterator[Sequence[Tensor | None]]:
        parts, like = self._ranks.dp_size, to_local(self.parameters[0].detach())
        columns = []
        for gradient, size in zip(self.pop_gradients(), self._part_sizes, strict=True):
            flat = like.new_zeros(parts * size) if gradient is None else gradient.reshape(-1)
            if missing := parts * size - len(flat):
                flat = functional.pad(flat, (0, missing))
            columns.append(flat.view(parts, size))
        sent, sizes = torch.cat(columns, dim=1), self._sizes()
        del columns
        for row in _all_to_all(sent, self._ranks):
            yield [t[:size] for t, size in zip(row.split(self._part_sizes), sizes, strict=True)]


def unsharded_norms(
    named: dict[str, Tensor], ranks: Ranks, measure: Callable[[dict[str, Tensor]], Tensor]
) -> Tensor:
    """Return the norms that the unsharded tensors would have, to the bit.

    A float sum depends on where it is cut, so each tensor is measured whole, on one rank.
    """
    parts, names, gradients = ranks.dp_size, list(named), list(named.values())
    norms = torch.zeros(len(gradients), measure({}).shape[1], dtype=torch.float64)
    # The ranks take one tensor each at a time, so those of one size should come together.
    places = iter(sorted(range(len(gradients)), key=lambda place: gradients[place].numel()))
    found = {}
    while batch := list(islice(places, parts)):
        pieces = [to_local(gradients[place]).reshape(-1) for place in batch]
        to_each = [len(piece) for piece in pieces] + [0] * (parts - len(batch))
        mine = batch[ranks.dp_rank] if ranks.dp_rank < len(batch) else None
        shape = torch.Size([0]) if mine is None else unsharded_shape(gradients[mine])
        size = _part_size(shape, parts)
        from_each = [len(range(shape.numel())[n * size : (n + 1) * size]) for n in range(parts)]
        whole = _all_to_all(torch.cat(pieces), ranks, to_each, from_each)
        if mine is not None:
            found[mine] = measure({names[mine]: whole.view(shape)})
    if found:
        norms[list(found)] = torch.cat(list(found.values())).cpu()
    return ranks.all_reduce(norms)
