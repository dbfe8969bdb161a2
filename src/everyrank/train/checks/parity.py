"""`parity`: one plain model, given the same weights and micro-batches, gets the same gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from everyrank.core.seeding import seed_everything
from everyrank.core.tensors import as_real
from everyrank.strategies.base import Strategy, Tensors
from everyrank.tasks.base import pass_name
from everyrank.tasks.specialized import may_have_no_signal
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import to_device
from everyrank.utils.checks import check_result
from everyrank.utils.storage import Record

LIMITS = {"fp32": 1e-3, "bf16": 5e-2}
# A tensor's error is measured against its own norm plus this share of the whole gradient's.
# A bias before BatchNorm has a true gradient of zero, and would otherwise compare noise to noise.
_FLOOR = 1e-2
# Where a task may have no signal, a gradient with a smaller norm is only rounding noise.
_NOISE = 1e-8


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(as_real(tensor), dtype=torch.float64))


def _relative_errors(found: Tensors, expected: Tensors, floor: float) -> dict[str, float]:
    nothing = torch.zeros(())
    return {
        f"the gradient of {name}": _norm(found.get(name, nothing) - expected.get(name, nothing))
        / (_norm(expected.get(name, nothing)) + floor)
        for name in sorted(found.keys() | expected.keys())
    }


class Parity:
    def __init__(self, strategy: Strategy, precision: str, results: list[Record]) -> None:
        self._strategy, self._results = strategy, results
        half = any(p.element_size() < 4 for p in strategy.trainable.values())
        self._limit = LIMITS["bf16" if half else precision]
        self._noise = _NOISE if may_have_no_signal(strategy.train_module.task) else 0.0
        self._reference: TrainModule | None = None

    @property
    def _has_seen_a_gradient(self) -> bool:
        return any(result["has_gradient"] for result in self._results)

    def check(
        self, step: int, local_batches: dict[int, Any], count: float, loss: float, norm: float
    ) -> None:
        """Compare a step's loss and gradient, before the update. Every rank has to call this.

        If the first steps had no gradient, the first later one that has is compared too.
        """
        strategy, ranks = self._strategy, self._strategy.ranks
        wanted = strategy.settings.parity_steps
        still_waiting = wanted and not self._has_seen_a_gradient
        if step > wanted and not (still_waiting and norm > self._noise):
            return
        phase = strategy.train_module.task.run_state.phase
        if any((found["step"], found.get("phase", "")) == (step, phase) for found in self._results):
            return  # Before a rank died, later in this step.
        batches = ranks.gather_in_order(to_device(local_batches, torch.device("cpu")))
        weights, gradients = strategy.full_state_dict(), strategy.full_gradients()

        def compare() -> Record:
            expected_loss, expected = self._plain_step(step, weights, batches, count)
            whole = math.hypot(*map(_norm, expected.values()))
            floor = _FLOOR * whole + (self._noise if whole else _NOISE)
            errors = _relative_errors(gradients, expected, floor)
            errors["the loss"] = abs(loss - expected_loss) / (abs(expected_loss) + 1e-3)
            worst = max(errors, key=lambda name: (math.isnan(errors[name]), errors[name]))
            found = {"step": step, "error": errors[worst], "where": worst, "phase": phase}
            return found | {"has_gradient": whole > self._noise}

        self._results.append(ranks.on_rank_zero(compare))
        if step >= wanted:
            self._reference = None

    def _plain_step(
        self, step: int, weights: Tensors, batches: list[Any], count: float
    ) -> tuple[float, Tensors]:
        strategy = self._strategy
        reference = self._reference = self._reference or strategy.plain_module()
        reference.model.load_state_dict(weights, strict=False)
        names = strategy.names_by_phase[reference.task.run_state.phase]
        mean, gradients = 0.0, dict[str, Tensor]()
        for index, batch in enumerate(batches):
            reference.set_buffers(dict(strategy.train_module.named_buffers()))
            seed_everything(strategy.settings.seed, step, index, pass_name(reference.task))
            loss = reference(to_device(batch, strategy.ranks.device)).total / count
            loss.backward()
            mean += loss.item()
            # Added up here, since autograd would add twice to gradients that share memory.
            for name, parameter in reference.model.named_parameters():
                if parameter.grad is not None and name in names:
                    term = parameter.grad.to_dense().cpu()
                    wide = term.to(torch.promote_types(term.dtype, torch.float32))
                    gradients[name] = gradients.get(name, 0) + wide
            reference.zero_grad()
        return mean, gradients

    def check_results(self) -> list[Record]:
        if not self._results:
            return []
        worst = max(
            self._results, key=lambda result: (math.isnan(result["error"]), result["error"])
        )
        steps = len({result["step"] for result in self._results})
        detail = (
            f"over {steps} steps, the largest relative error is in {worst['where']}, "
            f"at step {worst['step']}"
        )
        applies = self._has_seen_a_gradient
        detail += "" if applies else "; every gradient was zero, so there was nothing to compare"
        return [check_result("parity", worst["error"], self._limit, detail, applies)]
