"""Several datasets as one: their records combined, and their splits laid end to end.

A run's data is one folder. For a mixture, that holds a folder for each dataset, and
`with-validation` below it stands for each one's view of that name.
"""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import numpy as np

from everyrank.data.shards.manifest import DATASET, WITH_VALIDATION, with_validation
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.causes import abridged
from everyrank.utils.errors import DataError
from everyrank.utils.storage import Record, digest_of, read_record

NameOrShares = str | Mapping[str, float]
_SPREADS = {"std": "mean", "label_std": "label_mean"}
_AVERAGED = ("mean", "label_mean", "fill")
_OF_ONE_DATASET = ("counts", "training_tokens", "positive", "only_documents")
# Samples of one dataset may have these or not.
_OPTIONAL_FIELDS = {"source", "tools", "chat_template_kwargs"}


def dataset_folders(data: Path, dataset: NameOrShares) -> dict[str, Path]:
    if isinstance(dataset, str):
        return {dataset: data}
    if data.name == WITH_VALIDATION:
        return {name: with_validation(data.parent / name) for name in dataset}
    return {name: data / name for name in dataset}


def fingerprint_of(dataset: NameOrShares, records: Mapping[str, Record]) -> str:
    """The shares are settings, and no part of it."""
    each = {name: record["fingerprint"] for name, record in records.items()}
    return each[dataset] if isinstance(dataset, str) else digest_of(each)


def stored_fingerprint(data: Path, dataset: NameOrShares) -> str | None:
    paths = {name: folder / DATASET for name, folder in dataset_folders(data, dataset).items()}
    if not all(map(Path.exists, paths.values())):
        return None
    return fingerprint_of(dataset, {n: read_record(path, "dataset") for n, path in paths.items()})


def with_fingerprint(data: Path, dataset: NameOrShares, fingerprint: str) -> Path | None:
    """Return the data or its view with a validation split, whichever has this fingerprint."""
    places = (data, data / WITH_VALIDATION)
    return next((p for p in places if stored_fingerprint(p, dataset) == fingerprint), None)


def read_dataset(data: Path, dataset: NameOrShares) -> Record:
    """A mixture's record is that of its largest share, with the splits and `info` of all."""
    folders = dataset_folders(data, dataset)
    records = {name: read_record(folder / DATASET, "dataset") for name, folder in folders.items()}
    if isinstance(dataset, str):
        return records[dataset]
    largest = max(dataset, key=dataset.__getitem__)
    for name, record in records.items():
        _refuse_other_info(largest, records[largest]["info"], name, record["info"])
    splits = dict.fromkeys(split for record in records.values() for split in record["splits"])
    infos = [record["info"] for record in records.values()]
    is_mixed = len({bool(info.get("only_documents")) for info in infos}) > 1
    of_text = {"only_documents": False, "documents_and_chats": True} if is_mixed else {}
    return records[largest] | {
        "fingerprint": fingerprint_of(dataset, records),
        "splits": {s: sum(r["splits"].get(s, 0) for r in records.values()) for s in splits},
        "info": records[largest]["info"] | _statistics(infos, list(dataset.values())) | of_text,
        "datasets": {name: record["settings"] for name, record in records.items()},
    }


def _statistics(infos: list[Record], shares: list[float]) -> Record:
    """Return the means and deviations of the rows that the mixture draws at its start."""

    def each(key: str) -> np.ndarray:
        return np.array([info[key] for info in infos], np.float64)

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=shares)

    shared = set.intersection(*map(set, infos))
    found = {key: average(each(key)) for key in _AVERAGED if key in shared}
    for key, mean in _SPREADS.items():
        if {key, mean} <= shared:
            found[key] = np.sqrt(average(each(key) ** 2 + (each(mean) - found[mean]) ** 2))
    return {key: value.tolist() for key, value in found.items()}


def _refuse_other_info(name: str, info: Record, other: str, its_info: Record) -> None:
    for key in sorted((info.keys() | its_info.keys()) - {*_SPREADS, *_AVERAGED, *_OF_ONE_DATASET}):
        if info.get(key) != its_info.get(key):
            raise _unmixable(name, other, key, info.get(key), its_info.get(key))


def _unmixable(name: str, other: str, what: str, ours: object, theirs: object) -> DataError:
    found = f"{name} has {str(ours)[:100]}, and {other} has {str(theirs)[:100]}"
    if what != "shape" and isinstance(ours, list) and isinstance(theirs, list):
        only = [
            f"only {owner} has {abridged(extra)}"
            for owner, own, others in ((name, ours, theirs), (other, theirs, ours))
            if (extra := [str(entry) for entry in own if entry not in others])
        ]
        found = "; ".join(only) or "they are in another order"
    return DataError(
        f"{name} and {other} cannot be mixed, as they differ in their {what}: {found}. Make them "
        "agree, or remove one from the experiment's dataset."
    )


class MixedSplit:
    """One split of each of a mixture's datasets. A position counts through all of them."""

    def __init__(self, parts: dict[str, ShardDataset]) -> None:
        self.parts, self._in_order = parts, list(parts.values())
        self.first_positions = list(accumulate(map(len, self._in_order), initial=0))

    def dataset_at(self, position: int) -> int:
        return bisect_right(self.first_positions, position) - 1

    def locate(self, position: int) -> tuple[ShardDataset, int]:
        number = self.dataset_at(position)
        return self._in_order[number], position - self.first_positions[number]

    def refuse_other_fields(self) -> None:
        def fields_of(split: ShardDataset) -> list[str]:
            return sorted(n for n in split[0].keys() - _OPTIONAL_FIELDS if not n.startswith("__"))

        (name, ours), *others = ((name, fields_of(split)) for name, split in self.parts.items())
        for other, theirs in others:
            if ours != theirs:
                raise _unmixable(name, other, "fields", ours, theirs)


Split = ShardDataset | MixedSplit


def parts_of(split: Split) -> dict[str, ShardDataset]:
    """Outside a mixture, the one dataset has no name."""
    return split.parts if isinstance(split, MixedSplit) else {"": split}
