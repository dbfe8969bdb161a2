"""`fsdp`: FSDP2, which shards weights, gradients and optimizer state over the ranks."""

from typing import Any

from torch import Tensor
from torch.distributed.fsdp import fully_shard

from everyrank.errors import StudyError
from everyrank.parallel.strategy import Strategy
from everyrank.parallel.units import blocks_of
from everyrank.tasks.base import Loss


class Fsdp(Strategy):
    shards_weights = cuts_on_the_cpu = True

    def distribute(self) -> None:
        if any(parameter.is_complex() for parameter in self.model.parameters()):
            raise StudyError("FSDP cannot shard complex weights. Use the strategy exact or ddp.")
        mesh = self.ranks.mesh["data"]
        # Other units would change the order of float sums, and so the hashes of old runs.
        for block in blocks_of(self.objective, sequential_too=False):
            fully_shard(block, mesh=mesh)
        root: Any = fully_shard(self.objective, mesh=mesh, reshard_after_forward=True)
        if self.objective.task.has_unused_parameters:
            # Or each rank would send the gradients that it has, to be added to other weights'.
            if not hasattr(root, "set_reduce_scatter_unused_params"):
                raise StudyError(
                    "this torch's FSDP cannot train a task with has_unused_parameters. "
                    "Upgrade torch, or use the strategy exact or ddp."
                )
            root.set_reduce_scatter_unused_params(True)

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        loss: Loss = self.objective(batch)
        # FSDP averages over ranks, and the weight already divides by the whole step's count.
        (loss.total * (weight * self.ranks.data_size)).backward()
        return loss

    def _of_all_parts(self, norms: Tensor) -> Tensor:
        return self.ranks.side_by_side(norms, self.ranks.everyone)
