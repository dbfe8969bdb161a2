"""`parity`: one plain model, given the same weights and micro-batches, gets the same gradient."""

import math
import time
from typing import Any

import torch

from everyrank.checks.verdict import verdict
from everyrank.parallel.strategy import Strategy, Tensors
from everyrank.storage import Record
from everyrank.tasks.base import Objective
from everyrank.training.batches import seed_everything, to_device

LIMITS = {"fp32": 1e-3, "bf16": 5e-2}
# A tensor's error is measured against its own norm plus this share of the whole gradient's.
# A bias before BatchNorm has a true gradient of zero, and would otherwise compare noise to noise.
_FLOOR = 1e-2


def _relative_errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    floor = _FLOOR * math.hypot(*(float(tensor.norm()) for tensor in expected.values())) + 1e-8
    nothing = torch.zeros(())
    return {
        f"the gradient of {name}": float(
            (found.get(name, nothing) - expected.get(name, nothing)).norm()
            / (expected.get(name, nothing).norm() + floor)
        )
        for name in sorted(found.keys() | expected.keys())
    }


class Parity:
    def __init__(
        self,
        strategy: Strategy,
        precision: str,
        results: list[Record],
    ) -> None:
        self._strategy = strategy
        self._limit, self._results = LIMITS[precision], results
        self._reference: Objective | None = None
        self.seconds = 0.0

    def check(self, step: int, own_batches: dict[int, Any], count: int, loss: float) -> None:
        """Compare a step's loss and gradient, before the update. Every rank has to call this."""
        strategy, ranks = self._strategy, self._strategy.ranks
        if step > strategy.settings.parity_steps:
            self._reference = None
            return
        started, waited = time.perf_counter(), ranks.waited_s
        batches = ranks.gather_slots(to_device(own_batches, torch.device("cpu")))
        weights, gradients = strategy.whole_weights(), strategy.whole_gradients()
        result = None
        if ranks.leads:
            expected_loss, expected = self._plain_step(step, weights, batches, count)
            errors = _relative_errors(gradients, expected)
            errors["the loss"] = abs(loss - expected_loss) / (abs(expected_loss) + 1e-3)
            worst = max(errors, key=lambda name: (math.isnan(errors[name]), errors[name]))
            result = {"step": step, "error": errors[worst], "where": worst}
            result["has_gradient"] = any(bool(gradient.any()) for gradient in expected.values())
        self._results.append(ranks.from_leader(result or {}))
        self.seconds += time.perf_counter() - started
        ranks.waited_s = waited

    def _plain_step(
        self, step: int, weights: Tensors, batches: list[Any], count: int
    ) -> tuple[float, Tensors]:
        ranks, seed = self._strategy.ranks, self._strategy.settings.seed
        reference = self._reference = self._reference or self._strategy.plain_objective()
        reference.zero_grad()
        reference.model.load_state_dict(weights, strict=False)
        buffers = {n: weights[n] for n, _ in reference.model.named_buffers() if n in weights}
        mean = 0.0
        for slot, batch in enumerate(batches):
            ranks.watchdog.beat()
            reference.model.load_state_dict(buffers, strict=False)
            seed_everything(seed, step, slot, "loss")
            loss = reference(to_device(batch, ranks.device)).total / count
            loss.backward()
            mean += loss.item()
        named = reference.model.named_parameters()
        return mean, {name: p.grad.to_dense().cpu() for name, p in named if p.grad is not None}

    def verdicts(self) -> list[Record]:
        if not self._results:
            return []
        worst = max(
            self._results, key=lambda result: (math.isnan(result["error"]), result["error"])
        )
        detail = (
            f"over {len(self._results)} steps, the largest relative error is in {worst['where']}, "
            f"at step {worst['step']}"
        )
        if not any(result["has_gradient"] for result in self._results):
            detail += "; every gradient was zero, which shows little: raise parity_steps"
        return [verdict("parity", worst["error"], self._limit, detail)]
