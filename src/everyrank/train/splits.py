"""Opens the splits that a run trains and evaluates on."""

from pathlib import Path

from everyrank.data.mixtures import MixedSplit, Split, dataset_folders, parts_of
from everyrank.data.shards.manifest import DATASET
from everyrank.tasks.base import Task
from everyrank.utils.storage import read_record


def open_splits(task: Task, data: Path) -> dict[str, Split]:
    """A mixture's held-out split has those of its datasets that have one."""
    if not task.settings.is_mixture:
        return {name: task.open_split(data / name) for name in _split_names(data)}
    folders = dataset_folders(data, task.settings.dataset)
    names = {dataset: _split_names(folder) for dataset, folder in folders.items()}
    return {
        name: MixedSplit(
            {d: task.open_split(folders[d] / name) for d in folders if name in names[d]}
        )
        for name in dict.fromkeys(name for own in names.values() for name in own)
    }


def _split_names(folder: Path) -> list[str]:
    return list(read_record(folder / DATASET, "dataset")["splits"])


def review_splits(task: Task, splits: dict[str, Split]) -> None:
    if isinstance(train := splits["train"], MixedSplit) and not task.settings.mixes_fields:
        train.refuse_other_fields()
    parts = {name: parts_of(split) for name, split in splits.items()}
    for dataset in parts["train"]:
        task.review_data({name: own[dataset] for name, own in parts.items() if dataset in own})


def reopened(task: Task, split: Split) -> Split:
    """Return the split without the samples that it keeps in memory."""
    if isinstance(split, MixedSplit):
        return MixedSplit(
            {name: task.open_split(part.folder) for name, part in split.parts.items()}
        )
    return task.open_split(split.folder)
