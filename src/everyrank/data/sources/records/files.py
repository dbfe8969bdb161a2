"""Which of a source's files hold its records. None is passed over for another's format."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

from everyrank.data.sources.base import Reader
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.named_splits import splits_of_files, without_split_words
from everyrank.data.sources.records import arrow, json_file, workbook
from everyrank.data.sources.records.base import RecordFile, names_any
from everyrank.data.sources.records.delimited import Delimited
from everyrank.data.sources.settings import Store
from everyrank.utils.compression import plain_name
from everyrank.utils.errors import DataError
from everyrank.utils.findings.reading import MISSING_PARTS, OTHER_FIELDS, SEVERAL_SUBSETS

_COMPARED = 10_000
_DELIMITED = (".csv", ".tsv")
SUFFIXES = (*json_file.SUFFIXES, *_DELIMITED, *arrow.SUFFIXES, *workbook.SUFFIXES)
# What Hugging Face, Kaggle and Excel keep beside the data.
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|dataset-metadata|datapackage)\.json|cache-.*\.arrow|~\$.*"
)
_NUMBERED = re.compile(r"(.*?)(\d+)(-of-\d+|(?=\.(?:tar|tgz)\b)).*", re.IGNORECASE)


def _suffix(name: str) -> str:
    return PurePosixPath(plain_name(name)).suffix.lower()


def with_format(files: dict[str, Path], suffixes: Sequence[str]) -> dict[str, Path]:
    """Return the files with these suffixes, compressed or not, apart from metadata."""
    return {
        name: path
        for name, path in files.items()
        if plain_name(name).lower().endswith(tuple(suffixes))
        and not _METADATA.fullmatch(PurePosixPath(name).name)
    }


def _stem(name: str) -> str:
    return plain_name(name).rpartition(".")[0]


def _rank(name: str) -> tuple[int, bool]:
    """Of one file in several forms, that of the lowest rank is read."""
    suffix = _suffix(name)
    return SUFFIXES.index(suffix) if suffix in SUFFIXES else 0, name != plain_name(name)


def open_file(
    reader: Reader,
    name: str,
    path: Path,
    wanted: Collection[str] = (),
    names: Sequence[str] | None = None,
    numbers_as_text: bool = False,
) -> RecordFile:
    """A header is known by one of the `wanted` names. `names` are for a file without one."""
    if not path.exists():
        raise DataError(f"{path}: is a link to nothing. Mend or remove it.")
    if (suffix := _suffix(name)) in arrow.SUFFIXES:
        return arrow.ArrowFile(reader, name, path)
    if suffix in workbook.SUFFIXES:
        return workbook.Workbook(reader, name, path, wanted, names)
    if suffix not in _DELIMITED:
        file = json_file.JsonFile(reader, name, path, numbers_as_text)
        if suffix in json_file.SUFFIXES or file.starts_as_json:
            return file
    return Delimited(reader, name, path, wanted, names)


def open_files(
    reader: Reader,
    files: dict[str, Path],
    wanted: Collection[str],
    lacking: Callable[[RecordFile], str],
    names: Sequence[str] | None = None,
    numbers_as_text: bool = False,
    documents: Collection[Path] = (),
) -> dict[str, RecordFile]:
    """Open a source's files of records, or its only file whatever it is called.

    `lacking` words what is wrong with a file that has none of the `wanted` names. One that is
    smaller than the plain `documents` beside it is taken to be about them.
    """
    found = files if len(files) == 1 and not documents else with_format(files, SUFFIXES)
    room = sum(path.stat().st_size for path in documents if path.exists())
    by_stem: dict[str, RecordFile] = {}
    for name in sorted(found, key=_rank):
        file = open_file(reader, name, found[name], wanted, names, numbers_as_text)
        is_json = isinstance(file, json_file.JsonFile) and _suffix(name) == ".json"
        may_be_about_others = is_json and len(files) > 1 and not file.has_several_objects  # type: ignore[attr-defined]
        is_about_others = may_be_about_others or file.path.stat().st_size < room
        if first := by_stem.get(_stem(name)):
            if _has_any(file, wanted) and _has_any(first, wanted):
                _refuse_unlike(first, file)
        elif _has_any(file, wanted) or not is_about_others:
            by_stem[_stem(name)] = file
    opened = {file.name: file for file in sorted(by_stem.values(), key=lambda file: file.name)}
    unfit = [file for file in opened.values() if file.columns and not _has_any(file, wanted)]
    if unfit and len(unfit) == len(opened) and not documents:
        raise DataError(lacking(unfit[0]))
    for file in unfit:
        OTHER_FIELDS.report(f"{lacking(file)}\nIf it is no data, move it out of the source.")
        del opened[file.name]
    return opened


def _refuse_unlike(first: RecordFile, second: RecordFile) -> None:
    """Only one is read of a file in two forms."""
    counts = {sum(1 for _ in islice(file.records(), _COMPARED)) for file in (first, second)}
    if len(counts) > 1:
        raise DataError(
            f"{first.path} and {second.path.name} have one name, but not equally many records. "
            "Remove one if it is an old copy, or rename it to have both read."
        )


def _has_any(file: RecordFile, wanted: Collection[str]) -> bool:
    outer = {*wanted, *(name.partition(".")[0] for name in wanted)}
    return bool(names_any([*file.columns, *file.partition], outer))


def splits_of(reader: Reader, names: Collection[str]) -> dict[str, str | None]:
    """Return each file's own split. Refuse files that are several datasets, or less than one."""
    dataset, splits = reader.dataset, splits_of_files(names)
    is_pattern = isinstance(dataset.origin, Store) and re.search(r"[*?\[]", dataset.source)
    if is_pattern or dataset.expect_samples:  # The user has chosen them, or has them counted.
        return splits
    homes = {PurePosixPath(name).parent.as_posix() for name in names if splits[name] == "train"}
    subsets = sorted(h for h in homes if without_split_words(h) == h.lower() and "=" not in h)
    if len(subsets) > 1:
        SEVERAL_SUBSETS.report(
            f"{dataset.source}: the folders {abridged(subsets)} each hold a training split, as "
            "different subsets or versions do. Name one of them as the source."
        )
    series: dict[tuple[str, int, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1], len(match[2]), match[3]].add(int(match[2]))
    if gaps := [
        f"{start}{number + 1:0{digits}}{end}"
        for (start, digits, end), numbers in series.items()
        for number in sorted(numbers)[:-1]
        if number + 1 not in numbers
    ]:
        MISSING_PARTS.report(
            f"{dataset.source}: the numbering of its files has gaps, at {abridged(gaps)}. Fetch "
            "what is missing, or give the number of samples as  expect_samples:"
        )
    return splits
