"""`everyrank predict`: one line of a CSV file for each new sample."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from everyrank.core.sampler import cut
from everyrank.core.seeding import seed_everything
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.settings import ALL
from everyrank.inference import setup
from everyrank.tasks.base import SampleSpan, Task
from everyrank.tasks.specialized import collate_rows
from everyrank.tasks.train_module import TrainModule
from everyrank.train.batches import to_device
from everyrank.train.stored import opened
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings.training import NOT_FINITE
from everyrank.utils.progress import Progress, echo
from everyrank.utils.spreadsheets import write_csv
from everyrank.utils.storage import Record, write_text

_OUR_HEADER = re.compile(rb"(file,|row,)+prediction\b")


def predict(
    run_dir: Path, source: str, out: Path, changes: Record, device: str | None = None
) -> None:
    source, out = setup.from_here(source), out.expanduser().absolute()
    _refuse_to_overwrite(out, Path(source))
    with opened(run_dir) as run:
        dataset = setup.dataset_like(run, source, changes)
        chosen = setup.device_for(run, device)
        train_module = setup.train_module_of(run, chosen)
        if type(train_module.task).predict is Task.predict:
            train_module.task.predict(train_module.model, None)  # Refuses, before any file is read.
        with setup.new_data(run, dataset, False, ALL, None) as data:
            made = _predictions(train_module, data.samples, chosen, setup.uses_bf16(run, chosen))
            rows = [_row(*parts) for parts in zip(data.origins, made, data.cells, strict=True)]
    if broken := sum(any(map(_is_not_finite, row.values())) for row in rows):
        NOT_FINITE.report(f"{broken:,} predictions are not finite. The run may have diverged.")
    try:
        write_text(out, _as_csv(rows))
    except OSError as error:
        raise DataError(f"{out}: cannot be written ({error.strerror}). Name another.") from error
    echo(f"{len(rows):,} predictions: {out}")


def _refuse_to_overwrite(out: Path, source: Path) -> None:
    if out.is_dir():
        raise DataError(f"{out}: is a folder. Give --out a file, such as predictions.csv")
    if not (out.exists() and out.resolve().is_relative_to(source.resolve())):
        return
    with out.open("rb") as file:
        is_ours = _OUR_HEADER.match(file.read(100))
    if out.samefile(source) or not is_ours:
        raise DataError(
            f"{out}: is part of the source, and would be lost. Give --out another file."
        )


def _predictions(
    train_module: TrainModule, samples: ShardDataset, device: torch.device, bf16: bool
) -> Iterator[Record]:
    task, settings = train_module.task, train_module.task.settings
    batches = cut(range(len(samples)), settings.test_batch or settings.micro_batch)
    progress = Progress("predict", len(batches), "batch", only_if_slow=True)
    for index, positions in enumerate(batches):
        # One whole sample a row, also for a task that packs or cuts them to train.
        rows = [[SampleSpan(samples[p], 0, int(samples.index["length"][p]))] for p in positions]
        seed_everything(settings.seed, "evaluate", index)
        batch = to_device(collate_rows(task, rows, training=False), device)
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            made = task.predict(train_module.model, batch)
        is_rows = isinstance(made, list) and len(made) == len(rows)
        if not (is_rows and all(isinstance(row, dict) and "prediction" in row for row in made)):
            raise StudyError(
                f"{settings.task}: for a batch of {len(rows)} samples, predict has to return a "
                f"list of {len(rows)} dicts, each with the key 'prediction'."
            )
        yield from made
        progress.advance()


def _row(origin: Record, predicted: Record, cells: Mapping[str, str]) -> Record:
    row = origin | {key: _plain(value) for key, value in predicted.items() if key not in origin}
    return row | {f"source_{k}" if k in row else k: cell for k, cell in cells.items()}


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
    is_nested = isinstance(value, list | tuple | dict)
    return json.dumps(value, ensure_ascii=False, default=_plain_part) if is_nested else value


def _plain_part(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not np.isfinite(value)


def _as_csv(rows: list[Record]) -> str:
    write_csv(text := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row)), rows)
    return text.getvalue()
