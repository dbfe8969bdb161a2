"""A task and its model as the one module that strategies wrap."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from everyrank.core.tensors import assign
from everyrank.core.transformers_state import dynamic_ropes, is_from_transformers, reset_ropes
from everyrank.data.sources.causes import abridged
from everyrank.tasks.base import Loss, Task, as_loss
from everyrank.tasks.embedding import EmbeddingTask
from everyrank.tasks.patterns import matching
from everyrank.tasks.specialized import RolloutTask
from everyrank.utils.errors import StudyError


def _kept_in_eval_mode(model: nn.Module) -> list[nn.Module]:
    """Return the submodules that `build_model` chose to put in evaluation mode.

    `from_pretrained` returns every model in that mode, so there it counts only if all is frozen.
    """
    if not any(module.training for module in model.modules()):
        return []
    by_default = {
        part
        for module in model.modules()
        if is_from_transformers(module) and not module.training
        if any(parameter.requires_grad for parameter in module.parameters())
        for part in module.modules()
    }
    return [m for m in model.modules() if not m.training and m not in by_default]


class TrainModule(nn.Module):
    """A task and its model as one module, which strategies wrap while the task sees no wrapper."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device, bf16: bool) -> None:
        """The model stays where it is. `device` is where its passes will run."""
        super().__init__()
        self.task, self.model = task, model
        # Fused optimizers pair a weight with its gradient by place in memory, whatever the strides.
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        self._device_type, self._bf16 = device.type, bf16
        self._kept_in_eval_mode = _kept_in_eval_mode(model)
        self._ropes = dynamic_ropes(model.modules())
        self.frozen_by_settings: set[str] = set()
        self.never_trained: set[str] = set()
        """The weights that a user's task left frozen, and that no optimizer therefore has."""
        if task.settings.freeze:
            self._freeze()

    def _freeze(self) -> None:
        model = self.model
        chosen = matching(model, self.task.settings.freeze, "freeze")
        self.frozen_by_settings = {
            name for name in chosen if model.get_parameter(name).requires_grad
        }
        for name in chosen:
            model.get_parameter(name).requires_grad_(False)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise StudyError("freeze: leaves no weight to train. Narrow the patterns.")
        for prefix, module in model.named_modules():
            own = {name for name, _ in module.named_parameters(prefix, recurse=False)}
            # Or a frozen BatchNorm would go on changing, through its statistics.
            if getattr(module, "track_running_stats", False) and own and own <= chosen:
                self._kept_in_eval_mode.append(module)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._kept_in_eval_mode:
            module.training = False
        return self

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor], unsaved: Mapping[str, Tensor]) -> None:
        """Load a checkpoint's tensors one by one, since each may have to be put together first."""
        own = self.model.state_dict()
        for name in state:
            assign(own[name], state[name])
        self.set_buffers(unsaved)

    @torch.no_grad()
    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        """Copy in buffers, persistent or not. A cache of another shape is left as it is."""
        for name, buffer in self.named_buffers():
            fits = name in values and values[name].shape == buffer.shape
            if fits and buffer.layout == torch.strided:
                assign(buffer, values[name].to(buffer.device))

    def count(self, batch: Any, rows: int) -> int:
        count: Any = self.task.count(batch, rows)
        return count.item() if hasattr(count, "item") else count

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, torch.bfloat16, enabled=self._bf16)

    @torch.no_grad()
    def roll_out(self, batch: Any, step: int) -> Any:
        assert isinstance(self.task, RolloutTask)
        reset_ropes(self._ropes)
        with self.autocast():
            return self.task.roll_out(self.model, batch, step)

    @torch.no_grad()
    def embed(self, batch: Any) -> Any:
        assert isinstance(self.task, EmbeddingTask)
        reset_ropes(self._ropes)
        with self.autocast():
            return self.task.embed(self.model, batch)

    def forward(self, batch: Any, evaluating: bool = False) -> Any:
        try:
            output = self._forward(batch, evaluating)
        except RuntimeError as error:
            if torch.is_grad_enabled() or "does not require grad" not in str(error):
                raise
            with torch.enable_grad():  # A loss may hold a gradient, as a gradient penalty does.
                return self._forward(batch, evaluating)
        if torch.is_grad_enabled() and not evaluating:
            self._check_gradients(output)
        return output

    def _forward(self, batch: Any, evaluating: bool) -> Any:
        reset_ropes(self._ropes)
        with self.autocast():
            if evaluating:
                return self.task.evaluate(self.model, batch)
            return as_loss(self.task.loss(self.model, batch))

    def _check_gradients(self, loss: Loss) -> None:
        task, frozen = self.task, self.never_trained
        if not getattr(loss.total, "requires_grad", False):
            raise StudyError(
                f"{task.settings.task}: the loss of step {task.run_state.step} depends on no "
                "trainable weight. Compute it from the model, without detach() or item(). "
                "Neither a step nor a phase can be skipped."
            )
        named = self.model.named_parameters() if frozen else ()
        if unfrozen := [name for name, weight in named if weight.requires_grad and name in frozen]:
            raise StudyError(
                f"{task.settings.task}: step {task.run_state.step} unfreezes {abridged(unfrozen)}, "
                "but only weights that start out trainable are trained. Build them trainable, and "
                "set requires_grad in every step, as in  body.requires_grad_(step > 100)"
            )
