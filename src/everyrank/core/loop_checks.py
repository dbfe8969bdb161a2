"""Refuses the uses of `Steps` under which the bits would depend on the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils.data import IterableDataset

from everyrank.core.tensors import as_real, is_dtensor, to_floats
from everyrank.utils.errors import TrainingError

_STEPS_WITH_SUMS = 3
_CHANGES_IN_A_PASS = (
    "a weight changes between two micro-batches. Call optimizer.step(), and update any frozen "
    "copy of the model, after the inner loop and not inside it."
)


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
    if is_parallel or _is_inside_ddp(model) or any(map(is_dtensor, model.parameters())):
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


class Watch:
    """Follows a model's weights through the passes and updates of a user's loop."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._steps_begun = model, 0
        self._weights = list(model.parameters())
        self._is_in_a_pass = self._awaits_update = False
        self._at_last_pass: list[int] = []

    def _versions(self) -> list[int]:
        return [weight._version for weight in self._weights]

    def _checksums(self) -> list[str]:
        """A write through `.data` leaves a weight's version alone."""
        is_early = self._steps_begun <= _STEPS_WITH_SUMS
        sums = [as_real(weight.detach()).sum() for weight in self._weights] if is_early else []
        return list(map(str, to_floats(sums)))

    def before_update(self, optimizer: Optimizer, *_: Any) -> None:
        """A hook for all optimizers. Fused ones leave the versions alone too."""
        own = set(map(id, self._weights))
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if id(weight) in own:
                self._awaits_update = False
                if self._is_in_a_pass:
                    raise TrainingError(_CHANGES_IN_A_PASS)
            elif weight.grad is not None and not self._is_in_a_pass:
                raise TrainingError(
                    f"an optimizer updates a weight of shape {list(weight.shape)} outside the "
                    "model, whose gradient no rank adds up. Give Steps all that you train, as in "
                    "nn.ModuleList([model, head])."
                )

    def begin_step(self) -> None:
        is_unused = self._awaits_update and self._versions() == self._at_last_pass
        if is_unused and any(w.grad is not None and w.grad.any() for w in self._weights):
            raise TrainingError(
                "the last step's gradient was neither used nor zeroed, and steps do not add up. "
                "For larger updates, raise global_batch; to skip one, call zero_grad()."
            )
        self._weights = list(self._model.parameters())
        self._awaits_update, self._at_last_pass = True, self._versions()
        self._steps_begun += 1

    @contextmanager
    def a_pass(self) -> Iterator[None]:
        before = (self._versions(), self._checksums())
        trained = [weight.requires_grad for weight in self._weights]
        self._is_in_a_pass = True
        yield
        self._is_in_a_pass = False
        if before != (self._versions(), self._checksums()):
            raise TrainingError(_CHANGES_IN_A_PASS)
        if any(
            weight.requires_grad != was or (weight.grad is not None and not was)
            for weight, was in zip(self._weights, trained, strict=True)
        ):
            raise TrainingError(
                "weights were frozen or thawed within the inner loop. All that it trains has to "
                "require a gradient before each micro-batch, and again after it."
            )
