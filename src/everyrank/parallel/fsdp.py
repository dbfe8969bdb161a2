"""`fsdp`: FSDP2, which shards weights, gradients and optimizer state over the ranks."""

from collections import Counter
from typing import Any

from torch import nn
from torch.distributed.fsdp import fully_shard

from everyrank.errors import StudyError
from everyrank.parallel.strategy import Strategy
from everyrank.tasks.base import Loss


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost module lists, such as a transformer's layers."""
    if isinstance(module, nn.ModuleList) and not any(isinstance(m, nn.ModuleList) for m in module):
        return list(module)
    return [block for child in module.children() for block in _blocks(child)]


class Fsdp(Strategy):
    shards_weights = True

    def distribute(self) -> None:
        if any(parameter.is_complex() for parameter in self.model.parameters()):
            raise StudyError("FSDP cannot shard complex weights. Use the strategy exact or ddp.")
        mesh = self.ranks.mesh["data"]
        uses = Counter(id(p) for _, p in self.model.named_parameters(remove_duplicate=False))
        # A block that some ranks skip would leave the others waiting for its weights.
        for block in [] if self.objective.task.has_unused_parameters else _blocks(self.model):
            if all(uses[id(parameter)] == 1 for parameter in block.parameters()):
                fully_shard(block, mesh=mesh)  # Tied weights stay together, with the root.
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

    def finish_gradients(self) -> None:
        """Each backward pass has already reduced its gradients."""
