"""Writes the fingerprints of a user's own loop, and one step's trace, for `everyrank diff`."""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from everyrank.core.dataset_reader import DatasetReader
from everyrank.core.distributed import Group, group_size
from everyrank.core.engine import StepEngine
from everyrank.core.fingerprints import as_integers, bit_sum, fingerprint
from everyrank.core.prefetch import MicroBatch
from everyrank.core.sampler import StepRows
from everyrank.core.trace import StepTrace, write_trace
from everyrank.utils.errors import TrainingError
from everyrank.utils.installation import version

LOOP, STEPS = "loop.json", "steps.jsonl"
TRY = "EVERYRANK_TRY"
"""`everyrank try` sets it to JSON: the folder, the step to trace, and how many steps to run."""
_STEPS_BETWEEN_WRITES = 50


class Recorder:
    """Without a folder it does nothing. Only rank 0 writes, but all take part in a trace."""

    def __init__(
        self,
        model: nn.Module,
        engine: StepEngine,
        group: Group,
        settings: dict[str, Any],
        start: int,
        folder: str | Path | None,
        trace_step: int | None,
    ) -> None:
        self._steps_left: int | None = None
        if TRY in os.environ:
            folder, trace_step, most = json.loads(os.environ[TRY])
            self._steps_left = min(most, settings["steps"] - start)
        if trace_step and not folder:
            raise TrainingError("trace_step needs a folder to write to. Give record=DIR too.")
        self._model, self._engine, self._group = model, engine, group
        self._folder, self._trace_step = Path(folder or ""), trace_step
        self._writes = bool(folder) and not (group and group.rank())
        self._step: dict[str, Any] = {}
        self._bits: tuple[int, list] | None = None
        self._pending: list[tuple[dict[str, Any], int, list, list]] = []
        if self._writes:
            self._begin_files(settings, start)

    def _begin_files(self, settings: dict[str, Any], start: int) -> None:
        device = next(self._model.parameters()).device
        environment = {
            "everyrank": version(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        }
        record = {"format": "everyrank-loop", "version": 1, "settings": settings}
        record |= {"environment": environment, "world_size": group_size(self._group)}
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / LOOP).write_text(json.dumps(record, indent=1, default=int))
        log = self._folder / STEPS
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        log.write_text("".join(line for line in whole if json.loads(line)["step"] <= start))
        for stale in self._folder.glob("trace-*.json"):
            if int(stale.stem.removeprefix("trace-")) > start:
                stale.unlink()

    def begin_step(self, step: StepRows, local: list[MicroBatch], reader: DatasetReader) -> None:
        self._step = {"step": step.number, "epoch": step.epoch, "rows": step.size}
        if step.number == self._trace_step:
            self._engine.trace = trace = StepTrace(self._model)
            trace.add_all("start", self._model.state_dict().items())
            for micro in local:
                for position, sample in zip(*reader.samples(step, micro.index), strict=False):
                    trace.add("sample", f"sample {position}", sample, micro.index)

    def after_inner_loop(self, inputs: int, sums: dict[str, float]) -> None:
        if not (self._writes or self._engine.trace):
            return
        named = [(n, p.grad) for n, p in self._model.named_parameters() if p.grad is not None]
        if self._engine.trace:
            self._engine.trace.add_all("gradient", reversed(named))
        self._step, self._bits = sums | self._step, (inputs, bit_sum(g for _, g in named))

    def _note_weights(self) -> None:
        if self._bits and self._writes:
            weights = bit_sum(p for p in self._model.parameters() if p.requires_grad)
            self._pending.append((self._step, *self._bits, weights))
        self._bits = None

    def end_step(self) -> None:
        self._note_weights()
        if trace := self._engine.trace:
            self._engine.trace = None
            trace.add_all("update", self._model.state_dict().items())
            entries = trace.gather(self._group)
            if self._writes:
                path = self._folder / f"trace-{self._trace_step}.json"
                write_trace(path, {"entries": entries})
        if len(self._pending) >= _STEPS_BETWEEN_WRITES:
            self._write()
        if self._steps_left is not None:
            self._steps_left -= 1
            if not self._steps_left:  # What the script does after its loop does not run.
                self._write()
                sys.exit(0)

    def _write(self) -> None:
        steps, self._pending = self._pending, []
        sums = iter(as_integers([bits for step in steps for bits in step[2:]]))
        lines = [
            json.dumps(record | {"fingerprint": fingerprint(inputs, next(sums), next(sums))})
            for record, inputs, *_ in steps
        ]
        if lines:
            with (self._folder / STEPS).open("a") as log:
                log.write("\n".join(lines) + "\n")

    def close(self) -> None:
        """A loop that is left with `break` has still taken its last step."""
        self._note_weights()
        self._write()
