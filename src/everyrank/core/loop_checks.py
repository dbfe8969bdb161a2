"""Refuses the uses of `Steps` under which the bits would depend on the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer
from torch.utils.data import IterableDataset

from everyrank.core.fingerprints import content_crc
from everyrank.core.tensors import as_real, is_dtensor, to_floats
from everyrank.core.transformers_state import dynamic_ropes, is_from_transformers
from everyrank.utils.errors import TrainingError

_STEPS_WATCHED_CLOSELY = 3
_CHANGES_IN_THE_INNER_LOOP = (
    "a weight changes between two micro-batches. Call optimizer.step(), and update any frozen "
    "copy of the model, after the inner loop and not inside it."
)


def validate_arguments(dataset: Any, epochs: int | None, steps: int | None, **sizes: int) -> None:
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


def refuse_ddp(model: nn.Module, _: Any) -> None:
    """A forward hook, for a model that was wrapped and then handed over without its wrapper."""
    if nn.parallel.DistributedDataParallel._active_ddp_module is not None:
        raise TrainingError(
            "the model runs inside DDP, which would add its gradients as floats. Remove the "
            "wrapper, and call the plain model."
        )


class LoopWatch:
    """Follows a model's weights through the micro-batches and updates of a user's loop."""

    def __init__(self, model: nn.Module, watches_other_modules: bool) -> None:
        self._model, self._steps_begun = model, 0
        self._watches_other_modules = watches_other_modules
        self.ropes = dynamic_ropes(model.modules())
        """Those of the model, and of any other module that the loop runs."""
        self._gradients: dict[int, tuple[Tensor, int]] = {}
        self._weights = list(model.parameters())
        self._is_in_a_micro_batch = self._awaits_update = False
        self._versions_at_last_step: list[int] = []

    def _versions(self) -> list[int]:
        return [weight._version for weight in self._weights]

    def _checksums(self) -> list[str]:
        """A write through `.data` leaves a weight's version alone."""
        is_early = self._steps_begun <= _STEPS_WATCHED_CLOSELY
        sums = [as_real(weight.detach()).sum() for weight in self._weights] if is_early else []
        return list(map(str, to_floats(sums)))

    def before_update(self, optimizer: Optimizer, *_: Any) -> None:
        """A hook for all optimizers. Fused ones leave the versions alone too."""
        own = set(map(id, self._weights))
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if id(weight) in own:
                self._awaits_update = False
                if self._is_in_a_micro_batch:
                    raise TrainingError(_CHANGES_IN_THE_INNER_LOOP)
            elif weight.grad is not None and not self._is_in_a_micro_batch:
                raise TrainingError(
                    f"an optimizer updates a weight of shape {list(weight.shape)} outside the "
                    "model, whose gradient no rank adds up. Give Steps all that you train, as in "
                    "nn.ModuleList([model, head])."
                )

    def note_gradients(self) -> None:
        """Remember what the last step has left in `grad`, to tell it from new gradients."""
        found = ((id(weight), weight.grad) for weight in self._weights)
        self._gradients = {key: (grad, grad._version) for key, grad in found if grad is not None}

    def new_gradients(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Return the gradients that have been made since `note_gradients`, as by a penalty."""
        stale, self._gradients, found = self._gradients, {}, []
        for weight in self._model.parameters():
            before, version = stale.get(id(weight), (None, 0))
            if (grad := weight.grad) is not None and (
                grad is not before or grad._version != version
            ):
                found.append((weight, grad))
        return [(weight, grad.to_dense()) for weight, grad in found if grad.to_dense().any()]

    def begin_inner_loop(self, has_new_gradients: bool) -> None:
        is_unused = self._awaits_update and self._versions() == self._versions_at_last_step
        if (
            is_unused
            and not has_new_gradients
            and any(w.grad is not None and w.grad.any() for w in self._weights)
        ):
            raise TrainingError(
                "the last step's gradient was neither used nor zeroed, and steps do not add up. "
                "For larger updates, raise global_batch; to skip one, call zero_grad()."
            )
        self._weights = list(self._model.parameters())
        self._awaits_update, self._versions_at_last_step = True, self._versions()
        self._steps_begun += 1

    @contextmanager
    def _other_modules(self) -> Iterator[None]:
        """Refuse a module outside the model whose buffers change, such as a teacher's BatchNorm."""
        inside, seen = set(map(id, self._model.modules())), dict[int, tuple[nn.Module, int]]()

        def state_of(module: nn.Module) -> int:
            is_cache = is_from_transformers(module)
            return 0 if is_cache else content_crc(list(module.buffers(recurse=False)), True)

        def note(module: nn.Module, _: Any) -> None:
            if id(module) not in inside and id(module) not in seen:
                seen[id(module)] = (module, state_of(module))
                self.ropes += [rope for rope in dynamic_ropes([module]) if rope not in self.ropes]

        with register_module_forward_pre_hook(note):
            yield
        for module, before in seen.values():
            if self._watches_other_modules and state_of(module) != before:
                raise TrainingError(
                    f"a {type(module).__name__} outside the model changes its buffers in the inner "
                    "loop, so they would depend on the ranks. Put it in eval(), or give it to "
                    "Steps too, as in nn.ModuleList([model, teacher]). If nothing that is trained "
                    "depends on it, pass check_repeatable=False."
                )

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        before = (self._versions(), self._checksums())
        trained = [weight.requires_grad for weight in self._weights]
        self._is_in_a_micro_batch = True
        is_early = self._steps_begun <= _STEPS_WATCHED_CLOSELY
        with self._other_modules() if is_early else nullcontext():
            yield
        self._is_in_a_micro_batch = False
        if before != (self._versions(), self._checksums()):
            raise TrainingError(_CHANGES_IN_THE_INNER_LOOP)
        if any(
            weight.requires_grad != was or (weight.grad is not None and not was)
            for weight, was in zip(self._weights, trained, strict=True)
        ):
            raise TrainingError(
                "weights were frozen or unfrozen within the inner loop. All that it trains has to "
                "require a gradient before each micro-batch, and again after it."
            )
