"""The first rows of a run as its model gets them, for `everyrank preview` and the report."""

from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import Any

import torch

from everyrank.data.shards.codec import KEY
from everyrank.tasks.base import Task
from everyrank.train.batches import BatchSampler, prepare

_NO_TARGET = -100
_VALUES_SHOWN = 8
_CHARACTERS_SHOWN = 200


def _token_text(task: Task, tokens: list[int]) -> str:
    """A task may have a method `token_text`, which turns token ids into text."""
    if hasattr(task, "token_text"):
        return str(task.token_text(tokens))
    return "".join(f" {token}" for token in tokens)


def _marked(task: Task, inputs: list[int], targets: list[int]) -> str:
    """A target is the next token, so the last one may be no input."""
    tokens = [*inputs, targets[-1]] if targets[-1] != _NO_TARGET else inputs
    is_scored = [False, *(target != _NO_TARGET for target in targets)]
    runs = groupby(zip(is_scored, tokens, strict=False), key=lambda pair: pair[0])
    texts = ((scored, _token_text(task, [token for _, token in run])) for scored, run in runs)
    return "".join(f"[[{text}]]" if scored else text for scored, text in texts)


def _packed_row(task: Task, batch: Mapping[str, Any], row: int) -> str:
    inputs, targets = batch["inputs"][row].tolist(), batch["targets"][row].tolist()
    starts = (batch["positions"][row] == 0).nonzero().flatten().tolist()
    end = len(inputs)
    while end > starts[-1] + 1 and (inputs[end - 1], targets[end - 1]) == (0, _NO_TARGET):
        end -= 1  # Padding.
    segments = map(slice, starts, [*starts[1:], end])
    return "".join(_marked(task, inputs[segment], targets[segment]) for segment in segments)


def _summary(value: Any) -> str:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return repr(value)[:_CHARACTERS_SHOWN]
    first = value.flatten()[:_VALUES_SHOWN].tolist()
    shown = ", ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in first)
    more = ", ..." if value.numel() > _VALUES_SHOWN else ""
    kind = str(value.dtype).removeprefix("torch.")
    return f"{kind} {list(value.shape)}: {shown}{more}" if value.ndim else shown


def _fields(value: Any, row: int, rows: int, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield one row's part of each value in a nest of dicts, lists and tuples."""
    if isinstance(value, Mapping | tuple) or (isinstance(value, list) and not name):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key != KEY:
                yield from _fields(entry, row, rows, f"{name}.{key}".lstrip("."))
        return
    has_rows = isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim > 0)
    yield name or "batch", _summary(value[row] if has_rows and len(value) == rows else value)


def _described(task: Task, batch: Any, row: int, rows: int) -> dict[str, str]:
    if hasattr(task, "describe_row"):
        return dict(task.describe_row(batch, row))
    if isinstance(batch, Mapping) and {"inputs", "targets", "positions", "bounds"} <= batch.keys():
        return {"tokens": _packed_row(task, batch, row)}
    return dict(_fields(batch, row, rows))


def _all_rows(task: Task, sampler: BatchSampler) -> Iterator[dict[str, str]]:
    for number in range(1, min(sampler.steps, sampler.plan.steps_per_epoch) + 1):
        step = sampler.step(number)
        for index in range(len(step.micro_batches)):
            rows, batch = prepare(task, sampler.split, step, index)
            for place, (row, dataset) in enumerate(
                zip(rows, sampler.datasets_of(step, index), strict=True)
            ):
                numbers = ", ".join(str(int(span.sample[KEY]) + 1) for span in row)
                numbers += f" of {task.settings.dataset_names[dataset]}" * task.settings.is_mixture
                yield {"samples": numbers} | _described(task, batch, place, len(rows))


def preview(task: Task, sampler: BatchSampler, rows: int = 4) -> list[dict[str, str]]:
    """Scored tokens are in [[ ]]. `samples` has the numbers of a row's samples in the source."""
    return list(islice(_all_rows(task, sampler), rows))
