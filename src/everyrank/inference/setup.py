"""What predicting and scoring share: the run's arithmetic, its model, and new files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from everyrank.data.sources.new_data import NewData, read_new_data
from everyrank.data.sources.registry import kind_named
from everyrank.data.sources.settings import DatasetKind
from everyrank.tasks.train_module import TrainModule
from everyrank.train.environment import runs_bf16_natively
from everyrank.train.loading import restore
from everyrank.train.stored import StoredRun
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.findings import collecting, keep
from everyrank.utils.progress import echo
from everyrank.utils.settings import expand_path, merged
from everyrank.utils.storage import Record
from everyrank.utils.validation import Problems

_OF_THE_OLD_SOURCE = ("sha256", "mirrors", "expect_samples")


def device_for(run: StoredRun, wanted: str | None) -> torch.device:
    has_gpu = torch.cuda.is_available()
    if wanted == "cuda" and not has_gpu:
        raise StudyError("the device is to be cuda, and torch sees no GPU. Choose cpu.")
    return torch.device(wanted or (run.settings.device if has_gpu else "cpu"))


def uses_bf16(run: StoredRun, device: torch.device) -> bool:
    """As the run did, unless it has moved to a kind of device that would have to emulate it."""
    can = device.type == run.settings.device or runs_bf16_natively(device)
    return can and run.result["environment"]["precision"] == "bf16"


def train_module_of(run: StoredRun, device: torch.device) -> TrainModule:
    """With the run's threads and precision, its own test samples get the scores that it has."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # As in training: nothing pins that code.
    task, model = restore(run, device)
    torch.set_num_threads(run.settings.threads)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False
    return TrainModule(task, model.to(device), device, uses_bf16(run, device)).eval()


def from_here(source: str | Path) -> str:
    """Make a path absolute before the working directory changes. A built-in name stays."""
    path = expand_path(source)
    is_name = "://" in str(source) or not (path.exists() or path.suffix or path.parent.name)
    return str(source) if is_name else str(path.absolute())


def dataset_like(run: StoredRun, source: str, changes: Record) -> DatasetKind:
    """Return the settings of the run's dataset, for another source."""
    then = {k: v for k, v in run.dataset["settings"].items() if k not in _OF_THE_OLD_SOURCE}
    values, problems = merged(then, changes) | {"source": source}, Problems("--set", {})
    dataset = problems.validate(kind_named(values["kind"]), values, ())
    problems.raise_any()
    assert dataset
    return dataset


@contextmanager
def _explaining_keys() -> Iterator[None]:
    """Readers word their advice for a study file, and a command has none."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{error}\nTo change a key of the dataset, add --set KEY=VALUE") from error


@contextmanager
def new_data(
    run: StoredRun, dataset: DatasetKind, labelled: bool, split: str | None, near: Path | None
) -> Iterator[NewData]:
    """`near` is the folder for the temporary shards; by default the system's."""
    with tempfile.TemporaryDirectory(prefix=".everyrank-", dir=near) as scratch:
        with _explaining_keys(), collecting(allow=dataset.allow, shown=False) as findings:
            data = read_new_data(dataset, run.dataset, Path(scratch), labelled, split)
        keep(findings)
        echo(f"{dataset.source}: {data.tally}")
        yield data
