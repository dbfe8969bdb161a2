"""Refuses the uses of `Steps` under which the bits would depend on the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.data import IterableDataset

from everyrank.errors import TrainingError
from everyrank.exact.tensors import is_distributed


def refuse_unfit(dataset: Any, epochs: int | None, steps: int | None, **sizes: int) -> None:
    is_map = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not is_map:
        raise TrainingError(
            f"Steps needs a dataset with __len__ and __getitem__, not a {type(dataset).__name__}. "
            "For a DataLoader, pass its dataset."
        )
    if (epochs is None) == (steps is None):
        raise TrainingError("give Steps either epochs or steps.")
    sizes |= {"the dataset's length": len(dataset), "epochs or steps": epochs or steps or 0}
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise TrainingError(f"{name} has to be a whole number of 1 or more, not {size!r}.")


def _is_inside_ddp(model: nn.Module) -> bool:
    return any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules())


def refuse_wrapped(model: nn.Module) -> None:
    is_parallel = any(isinstance(module, nn.DataParallel) for module in model.modules())
    if is_parallel or _is_inside_ddp(model) or any(map(is_distributed, model.parameters())):
        raise TrainingError(
            "the model is wrapped in DDP, DataParallel or FSDP, which would add its gradients as "
            "floats. Remove the wrapper, and use the plain model."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TrainingError("the model has lazy weights. Run one batch through it first.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise TrainingError("the model has no weight that requires a gradient.")


def refuse_ddp_in_passes(model: nn.Module, _: Any) -> None:
    """A forward hook, for a model that was wrapped and then handed over without its wrapper."""
    if nn.parallel.DistributedDataParallel._active_ddp_module is not None:
        raise TrainingError(
            "the model runs inside DDP, which would add its gradients as floats. Remove the "
            "wrapper, and call the plain model."
        )


@contextmanager
def weights_left_alone(weights: list[nn.Parameter], step: int) -> Iterator[None]:
    def refuse() -> None:
        raise TrainingError(
            f"step {step}: a weight changes between two micro-batches. Call optimizer.step() "
            "after the inner loop, not inside it."
        )

    def before_update(optimizer: Optimizer, *_: Any) -> None:
        updated = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not updated.isdisjoint(map(id, weights)):
            refuse()

    versions = [weight._version for weight in weights]
    with register_optimizer_step_pre_hook(before_update):  # Fused ones leave the versions alone.
        yield
    if versions != [weight._version for weight in weights]:
        refuse()
