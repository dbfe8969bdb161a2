"""`fsdp`: FSDP2, which shards weights, gradients and optimizer state over the ranks."""

from typing import Any

from torch import Tensor
from torch.distributed.fsdp import fully_shard

from everyrank.strategies.base import Strategy
from everyrank.strategies.blocks import blocks_of
from everyrank.tasks.base import Loss
from everyrank.utils.errors import StudyError


class Fsdp(Strategy):
    shards_weights = init_on_cpu = True

    def distribute(self) -> None:
        if any(parameter.is_complex() for parameter in self.model.parameters()):
            raise StudyError("FSDP cannot shard complex weights. Use the strategy exact or ddp.")
        mesh = self.ranks.mesh["data"]
        for block in blocks_of(self.train_module):
            fully_shard(block, mesh=mesh)
        root: Any = fully_shard(self.train_module, mesh=mesh, reshard_after_forward=True)
        if self.has_unused_parameters:
            # Or each rank would send the gradients that it has, to be added to other weights'.
            if not hasattr(root, "set_reduce_scatter_unused_params"):
                raise StudyError(
                    "this torch's FSDP cannot train a task with has_unused_parameters. "
                    "Upgrade torch, or use the strategy exact or ddp."
                )
            root.set_reduce_scatter_unused_params(True)

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.train_module(batch)
        # FSDP averages over ranks, and the weight already divides by the whole step's count.
        (loss.total * (weight * self.ranks.dp_size)).backward()
        return loss

    def _gather_norms(self, norms: Tensor) -> Tensor:
        return self.ranks.all_gather(norms, self.ranks.world_group)
