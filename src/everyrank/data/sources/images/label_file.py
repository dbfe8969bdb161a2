"""Reads the classes of images from a table beside them, as Kaggle lays them out."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from everyrank.data.sources.base import Reader, Rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.images.settings import Images
from everyrank.data.sources.named_splits import NamedSplits, split_named
from everyrank.data.sources.records.base import RecordFile, find, folded
from everyrank.data.sources.records.files import SUFFIXES, open_file
from everyrank.data.sources.records.grid import Grid
from everyrank.data.sources.settings import MISSING_MARKERS
from everyrank.utils.errors import BadFile, DataError, suggest

LABEL_COLUMNS = ("label", "labels", "class", "category", "target")
_IMAGE = re.compile(r".*\.(jpe?g|png|tiff?|bmp|webp|gif)", re.IGNORECASE)
_MISSING = {"", *(marker.casefold() for marker in MISSING_MARKERS)}


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(_as_text, value))
    if isinstance(value, float):  # pandas' integers, beside a null.
        return str(value).removesuffix(".0")
    return "" if value is None else str(value).strip(" \t\ufeff")


def _as_path(text: str) -> str:
    return normalize("NFC", text).replace("\\", "/").removeprefix("./").casefold()


def _by_ending(pictures: Iterable[str]) -> dict[str, list[str]]:
    """List each image under every end of its path, with and without its extension."""
    index: dict[str, list[str]] = defaultdict(list)
    for name in pictures:
        path = PurePosixPath(_as_path(name))
        for parts in {path.parts, path.with_suffix("").parts}:
            for first in range(len(parts)):
                index["/".join(parts[first:])].append(name)
    return dict(index)


def files_called(wanted: str, files: dict[str, Path]) -> list[str]:
    given = Path(wanted).expanduser().resolve()
    found = [name for name in files if name == wanted]
    found = found or [name for name in files if name.endswith(f"/{wanted}")]
    return found or [
        n for n, path in files.items() if path.name == given.name and path.resolve() == given
    ]


def _locate(wanted: str, files: dict[str, Path], dataset: Images) -> str:
    found = files_called(wanted, files)
    if len(found) != 1:
        tables = [name for name in files if name.lower().endswith((*SUFFIXES, ".txt"))]
        raise DataError(
            f"{dataset.source}: labels: {wanted} has to name one file inside the source"
            + (f"; {suggest(wanted, tables[:20])}" if tables else ". Copy or link it there.")
        )
    return found[0]


class LabelFile:
    def __init__(self, reader: Reader, files: dict[str, Path], pictures: list[str]) -> None:
        dataset: Images = reader.dataset
        self._dataset, self._index = dataset, _by_ending(pictures)
        self._own_splits = NamedSplits(pictures)
        self._labels: dict[str, set[str]] = defaultdict(set)
        self.splits: dict[str, str | None] = {}
        self.rejected: list[Rejected] = []
        """The rows that name no image."""
        wanted = [dataset.labels] if isinstance(dataset.labels, str) else dataset.labels or ()
        self.files = [_locate(name, files, dataset) for name in wanted]
        splits = NamedSplits(self.files, by_file_name=True)
        for name in self.files:
            self._read(name, self._open(reader, name, files[name]), splits.of(name))
        self._folders = set(map(_folder, self._labels))
        self.by_folder = self._class_folders(pictures)

    def _images_called(self, cell: str) -> list[str]:
        """The file's paths may also be longer than ours, as when they are absolute."""
        parts = _as_path(cell).split("/")
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        for ending in filter(self._index.__contains__, endings):
            whole = [name for name in self._index[ending] if _as_path(name) == ending]
            return whole or (self._index[ending] if ending.count("/") == len(parts) - 1 else [])
        return []

    def _open(self, reader: Reader, name: str, path: Path) -> RecordFile:
        named = self._dataset.label_column
        file = open_file(reader, name, path, [named] if named else LABEL_COLUMNS)
        has_image = any(
            self._images_called(cell) or _IMAGE.fullmatch(cell) for cell in file.columns if cell
        )
        is_headerless = isinstance(file, Grid) and has_image
        return open_file(reader, name, path, names=()) if is_headerless else file

    def _file_column(self, file: RecordFile, rows: list[dict[str, str]]) -> str:
        def fit(column: str) -> tuple[int, int]:
            found = list(filter(self._images_called, {row.get(column, "") for row in rows}))
            # Between equals, file names win over row numbers.
            return len(found), sum(map(len, found))

        best = max(filter(None, file.columns), key=fit, default=None)
        if best is None or not fit(best)[0]:
            raise DataError(
                f"{file.path}: none of its columns names an image of the source. Give it a column "
                "of file names and a column of labels."
            )
        return best

    def _label_column(self, file: RecordFile, file_column: str) -> str:
        others = [n for n in file.columns if n and n != file_column and folded(n) != "split"]
        if wanted := self._dataset.label_column:
            found = list(filter(None, [find(wanted, others)]))
        else:
            found = (
                others if len(others) == 1 else [n for n in others if folded(n) in LABEL_COLUMNS]
            )
        if len(found) != 1:
            raise DataError(
                f"{file.path}: it is not clear which column holds the labels. Add  label_column:  "
                f"to the dataset; {suggest(wanted or '', others)}"
            )
        return found[0]

    def _read(self, name: str, file: RecordFile, split: str | None) -> None:
        rows = {
            number: row if isinstance(row, BadFile) else {k: _as_text(v) for k, v in row.items()}
            for number, row in file.records()
        }
        file_column = self._file_column(file, [r for r in rows.values() if isinstance(r, dict)])
        label_column, split_column = (
            self._label_column(file, file_column),
            find("split", file.columns),
        )
        for number, row in rows.items():
            try:
                if isinstance(row, BadFile):
                    raise row
                named = row.get(split_column, "") if split_column else ""
                if named and not split_named(named):
                    raise BadFile(f"its split '{named}' is not train, validation or test")
                own = split_named(named) or split
                picture = self._one_image(row.get(file_column, ""), own, _folder(name))
            except BadFile as error:
                self.rejected.append(Rejected.of(f"{name}, {file.unit} {number}", error))
                continue
            self._labels[picture].add(row.get(label_column, ""))
            self.splits[picture] = own

    def _one_image(self, cell: str, split: str | None, folder: str) -> str:
        found = self._images_called(cell)
        if not found:
            raise BadFile(f"names '{cell}', and the source has no such image")
        if found[1:]:  # As when train/ and test/ both count from 0.jpg.
            found = [name for name in found if name.startswith(folder)] or found
            found = [n for n in found if self._own_splits.of(n) == (split or "train")] or found
        if found[1:]:
            raise BadFile(f"'{cell}' could be {abridged(found)}; write its path")
        return found[0]

    def _class_folders(self, pictures: list[str]) -> dict[str, str]:
        """Images that are not listed may be in class folders, as Tiny ImageNet's for training."""
        classes = {label for labels in self._labels.values() for label in labels}
        parents = {
            tuple(parts[:depth])
            for parts in (name.split("/")[:-1] for name in pictures)
            for depth, part in enumerate(parts)
            if part in classes and not split_named(part)
        }
        found = {}
        for name in pictures:
            parts = name.split("/")[:-1]
            for depth, part in enumerate(parts):
                if tuple(parts[:depth]) in parents and _folder(name) not in self._folders:
                    found[name] = part
        return found

    def covers(self, name: str) -> bool:
        """A folder with no labelled image, such as a competition's test set, is not read."""
        return _folder(name) in self._folders or name in self.by_folder

    def of(self, name: str) -> str:
        labels = sorted(self._labels.get(name) or filter(None, [self.by_folder.get(name)]))
        if not labels:
            raise BadFile(f"is not listed in {', '.join(self.files)}")
        if labels[1:]:
            raise BadFile(f"is listed with different labels: {abridged(map(repr, labels))}")
        if labels[0].casefold() in _MISSING:
            raise BadFile(f"has no label: it is listed with '{labels[0]}'")
        return labels[0]
