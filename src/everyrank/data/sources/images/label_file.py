"""Reads the classes of images from a table beside them, as Kaggle lays them out."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from everyrank.data.sources.base import Rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.delimited import Delimited, Row
from everyrank.data.sources.images.settings import Images
from everyrank.data.sources.labels import MISSING_MARKERS
from everyrank.data.sources.named_splits import NamedSplits, split_named
from everyrank.utils.errors import BadFile, DataError, suggest
from everyrank.utils.text import TextOpener

LABEL_COLUMNS = ("label", "labels", "class", "category", "target")
_MISSING = {"", *(marker.casefold() for marker in MISSING_MARKERS)}


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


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
        tables = [name for name in files if name.lower().endswith((".csv", ".tsv", ".txt"))]
        raise DataError(
            f"{dataset.source}: labels: {wanted} has to name one file inside the source"
            + (f"; {suggest(wanted, tables[:20])}" if tables else ". Copy or link it there.")
        )
    return found[0]


class LabelFile:
    def __init__(
        self, dataset: Images, files: dict[str, Path], pictures: list[str], texts: TextOpener
    ) -> None:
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
            self._read(name, Delimited(files[name], texts), splits.of(name))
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

    def _rows(self, table: Delimited) -> list[Row]:
        rows = [
            (n, [c.strip(" \t\ufeff\x1a") for c in cells])
            for n, cells in table.rows(table.likeliest_delimiter())
        ]
        # A line with a single cell is a title or a comment, unless it names an image.
        return [
            (line, cells)
            for line, cells in rows
            if sum(map(bool, cells)) > 1 or any(map(self._images_called, filter(None, cells)))
        ]

    def _file_column(self, path: Path, rows: list[Row]) -> int:
        def fit(place: int) -> tuple[int, bool, int]:
            column = [cells[place] for _, cells in rows if place < len(cells)]
            found = [cell for cell in set(column) if self._images_called(cell)]
            # Between equals, file names win over the row numbers that pandas writes.
            return len(found), bool(column[0]), sum(map(len, found))

        best = max(range(max((len(cells) for _, cells in rows), default=0)), key=fit, default=None)
        if best is None or not fit(best)[0]:
            raise DataError(
                f"{path}: none of its columns names an image of the source. Give it a column "
                "of file names and a column of labels, separated by commas or tabs."
            )
        return best

    def _label_column(self, path: Path, header: list[str], file_column: int) -> int:
        others = [
            n for place, n in enumerate(header) if n and place != file_column and n != "split"
        ]
        if wanted := self._dataset.label_column:
            found = [name for name in others if name == wanted.casefold()]
        else:
            found = others if len(others) == 1 else [n for n in others if n in LABEL_COLUMNS]
        if len(found) != 1:
            raise DataError(
                f"{path}: it is not clear which column holds the labels. Add  label_column:  to "
                f"the dataset; {suggest(wanted or '', others)}"
            )
        return header.index(found[0])

    def _read(self, name: str, table: Delimited, split: str | None) -> None:
        rows = self._rows(table)
        file_column, first = self._file_column(table.path, rows), rows[0][1]
        header = [str(place + 1) for place in range(len(first))]
        top = first[file_column] if file_column < len(first) else ""
        is_row = self._images_called(top) or top.isdigit() or PurePosixPath(top).suffix
        if not is_row:
            header = [cell.casefold() for cell in first]
            rows = [(line, cells) for line, cells in rows if cells != first]
        label_column = self._label_column(table.path, header, file_column)
        for line, cells in rows:
            cells = cells + [""] * (len(header) - len(cells))
            named = cells[header.index("split")] if "split" in header else ""
            try:
                if any(cells[len(header) :]):
                    raise BadFile(f"has {len(cells)} cells where the first row has {len(header)}")
                if named and not split_named(named):
                    raise BadFile(f"its split '{named}' is not train, validation or test")
                own = split_named(named) or split
                picture = self._one_image(cells[file_column], own, _folder(name))
            except BadFile as error:
                self.rejected.append(Rejected.of(f"{name}, line {line}", error))
                continue
            self._labels[picture].add(cells[label_column])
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
