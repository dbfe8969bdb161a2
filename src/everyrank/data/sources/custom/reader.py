"""Reads a user's own map-style Dataset."""

import json
import os
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from everyrank.core.seeding import seed_everything
from everyrank.data.shards.codec import Sample
from everyrank.data.sources.base import Item, Reader, Rejected, Source, by_content
from everyrank.data.sources.custom.settings import CustomDataset
from everyrank.data.sources.custom.values import fields_of
from everyrank.data.sources.named_splits import split_named
from everyrank.data.sources.previews import images_in
from everyrank.data.sources.settings import SPLITS, Store
from everyrank.utils.errors import BadFile, DataError, describe
from everyrank.utils.findings.reading import OTHER_INFO
from everyrank.utils.panels import Panel
from everyrank.utils.user_code import load_reference, split_reference


def _label(fields: Sample) -> int | None:
    """Find the class where torchvision's datasets put it, if no field is called `label`."""
    label = fields.get("label", fields.get("1"))
    if isinstance(label, np.ndarray | np.generic) and label.ndim == 0:
        label = label.item()
    return int(label) if isinstance(label, int) else None


class CustomReader(Reader):
    dataset: CustomDataset
    unpacks_archives = False

    def _local_source(self, files: dict[str, Path]) -> Path:
        """Return the file or the folder that `source` names, or its copy in the cache."""
        origin = self.dataset.origin
        if isinstance(origin, Path):
            return origin
        name, file = next(iter(files.items()))
        if isinstance(origin, Store) and (
            len(files) > 1 or not origin.address.endswith(f"/{name}")
        ):
            return file.parents[name.count("/")]
        return file

    def open_files(self, files: dict[str, Path]) -> Source:
        self._source = self._local_source(files)
        self._by_process: dict[int, Any] = {}
        # The sums that torch computes depend on its threads, and so would the shards.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        data = self._data()
        self._splits = self._own_splits(data)

        def items() -> Iterator[Item | Rejected]:
            yield from self.map(self._item, range(len(data)))
            torch.set_num_threads(threads)

        info = self._info(data)
        self._warn_of_other_info(info)
        return Source(items(), len(data), info)

    def _warn_of_other_info(self, info: dict[str, Any]) -> None:
        trained = self.trained_on["info"] if self.trained_on else info
        if changed := [key for key in info if key != "classes" and info[key] != trained.get(key)]:
            OTHER_INFO.report(
                f"{self.dataset.kind} has other values of {', '.join(changed)} in its info than "
                "in training. The task gets the old ones; if the class itself applies them to "
                "its items, pass the old ones as options."
            )

    def _data(self) -> Any:
        """Each process builds its own, since a forked one would share the open files."""
        if os.getpid() not in self._by_process:
            self._by_process[os.getpid()] = self._build()
        return self._by_process[os.getpid()]

    def _build(self) -> Any:
        kind = self.dataset.kind
        try:
            make = load_reference(kind)
            seed_everything("own dataset")
            data = make(self._source, **self.dataset.options)
        except Exception as error:
            raise DataError(
                f"{kind} could not be built: {self._with_place(error)}. It is called with the "
                "source as a Path, and with the dataset's options: as keyword arguments."
            ) from error
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise DataError(f"{kind} is not a map-style Dataset. Give it __len__ and __getitem__.")
        return data

    def _with_place(self, error: Exception) -> str:
        """Describe an error, with the last line of the user's file that it passed through."""
        file = split_reference(self.dataset.kind)[0].absolute()
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        return describe(error) + (f" ({file.name}, line {lines[-1]})" if lines else "")

    def _info(self, data: Any) -> dict[str, Any]:
        given = getattr(data, "info", None)
        info = dict(given) if isinstance(given, dict) else {}
        if isinstance(classes := getattr(data, "classes", None), list | tuple | np.ndarray):
            info.setdefault("classes", [str(name) for name in classes])
        try:
            return json.loads(json.dumps(info))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{self.dataset.kind}: its info cannot be stored ({error}). Use only what JSON "
                "holds; an array's tolist() gives that."
            ) from error

    def _own_splits(self, data: Any) -> dict[int, str]:
        if not hasattr(data, "split_of"):
            return {}
        splits = {}
        for index in range(len(data)):
            try:
                named = data.split_of(index)
            except Exception as error:
                cause = self._with_place(error)
                raise DataError(f"{self.dataset.kind}: split_of({index}) raised {cause}") from error
            if named is None:
                continue
            if (split := split_named(str(named))) is None:
                raise DataError(
                    f"{self.dataset.kind}: split_of({index}) returned {named!r}. "
                    f"Return {', '.join(SPLITS)} or None."
                )
            splits[index] = split
        if splits and "train" not in splits.values():  # It names only what is held out.
            return {index: splits.get(index, "train") for index in range(len(data))}
        return splits

    def _item(self, index: int) -> Item | Rejected:
        data = self._data()
        # A random transform then gives the same sample in any process.
        seed_everything("own dataset", index)
        try:
            fields = fields_of(data[index], self.dataset.fields)
            item = by_content(fields, self._splits.get(index))
        except BadFile as error:
            return Rejected.of(f"item {index}", error)
        except Exception as error:  # The user's code may raise anything; each item is reported.
            return Rejected.of(f"item {index}", error, f"raised {self._with_place(error)}")
        return replace(item, label=_label(fields))

    def preview(self, samples: list[Sample], info: dict[str, Any]) -> Panel:
        return replace(super().preview(samples, info), pictures=list(images_in(samples)))
