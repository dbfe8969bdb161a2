"""One step in detail, small enough to send: a summary of every tensor, in the order of making."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everyrank.core.distributed import Group, all_gather_object
from everyrank.core.fingerprints import content_crc, leaves
from everyrank.core.order import scramble
from everyrank.core.tensors import as_real, to_local

STAGES = ("sample", "start", "batch", "module", "gradient", "update")
_SKETCH = 8


def _summary(leaf: Any) -> dict[str, Any]:
    """The distance between two sketches estimates that between their tensors (a CountSketch)."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        leaf = torch.from_numpy(leaf.astype(np.float64))
    if not isinstance(leaf, Tensor) or leaf.is_nested:
        return {"crc": content_crc(leaf, from_device=True), "text": str(leaf)[:80]}
    leaf = to_local(leaf.detach()).to_dense().cpu()
    values = np.nan_to_num(as_real(leaf).double().numpy().ravel(), posinf=0, neginf=0)
    mixed = scramble(np.arange(1, len(values) + 1, dtype=np.uint64)).view(np.int64)
    sketch = np.bincount(mixed % _SKETCH, np.where(mixed < 0, -values, values), _SKETCH)
    return {
        "crc": content_crc(leaf),
        "shape": list(leaf.shape),
        "dtype": str(leaf.dtype).removeprefix("torch."),
        "norm": float(np.sqrt(np.square(values).sum())),
        "sketch": sketch.tolist(),
    }


class StepTrace:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._entries: list[dict[str, Any]] = []

    def add(self, stage: str, name: str, value: Any, micro_batch: int = 0) -> None:
        for path, leaf in leaves(value):
            place = {"stage": stage, "micro_batch": micro_batch, "name": name + path}
            self._entries.append(place | _summary(leaf))

    def add_all(self, stage: str, named: Iterable[tuple[str, Any]]) -> None:
        for name, value in named:
            self.add(stage, name, value)

    @contextmanager
    def module_outputs(self, micro_batch: int) -> Iterator[None]:
        calls = Counter[str]()

        def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            calls[name] += 1
            again = f", call {calls[name]}" if calls[name] > 1 else ""
            label = f"{name or 'the model'} ({type(module).__name__}{again})"
            self.add("module", label, output, micro_batch)

        # A hook inside a compiled block would change its kernels.
        compiled = (m for m in self._model.modules() if getattr(m, "is_compiled", False))
        inside = {part for block in compiled for part in block.modules() if part is not block}
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if not (module in inside or isinstance(module, torch.jit.ScriptModule)):
                    hooks.enter_context(module.register_forward_hook(partial(note, name)))
            yield

    def gather(self, group: Group) -> list[dict[str, Any]]:
        """Return all ranks' entries, in an order that does not depend on the ranks."""
        entries = [entry for part in all_gather_object(self._entries, group) for entry in part]
        once = {(e["stage"], e["micro_batch"], e["name"]): e for e in reversed(entries)}
        in_order = (e for e in entries if once[e["stage"], e["micro_batch"], e["name"]] is e)
        return sorted(in_order, key=lambda e: (STAGES.index(e["stage"]), e["micro_batch"]))


def write_trace(path: Path, trace: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": "everyrank-trace", "version": 1} | trace))
