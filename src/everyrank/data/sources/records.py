"""Files that hold many records each: JSON Lines, a JSON array, or Parquet."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from everyrank.data.sources import parquet
from everyrank.data.sources.base import Item, Origin, Reader, Rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.named_splits import splits_of_files, without_split_words
from everyrank.utils.errors import BadFile, DataError, suggest
from everyrank.utils.text import Texts

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NO_ANSWER = "?"
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def record_files(files: dict[str, Path], *suffixes: str) -> dict[str, Path]:
    """Return the files of those text formats, or else Parquet, which is often a copy of them."""
    found = {
        name: path
        for name, path in with_suffix(files, *suffixes).items()
        if path.name not in _HUB_METADATA
    }
    return found or with_suffix(files, *parquet.SUFFIXES)


def splits_of(reader: Reader, files: dict[str, Path]) -> dict[str, str | None]:
    """Return each file's own split, and warn if the files seem to be several datasets."""
    for path in files.values():
        if not path.is_file():
            raise DataError(f"{path}: is a link to nothing. Mend or remove it.")
    splits = splits_of_files(files)
    homes = {PurePosixPath(name).parent.as_posix() for name in files if splits[name] == "train"}
    subsets = sorted(home for home in homes if without_split_words(home) == home.lower())
    if len(subsets) > 1:
        reader.warnings.append(
            f"the folders {abridged(subsets)} each hold a training split, and were joined. If they "
            "are different subsets or versions, name one of them as the source."
        )
    return splits


def _json_records(path: Path, texts: Texts, numbers_as_text: bool) -> Iterator[tuple[str, Any]]:
    """Yield each record's place and its value, or the error that it gave."""
    number = str if numbers_as_text else None
    with texts.open(path) as file:
        lines = ((place, line.strip("\ufeff\x1a \t\n")) for place, line in enumerate(file, 1))
        for index, (place, line) in enumerate(pair for pair in lines if pair[1]):
            is_array = index == 0 and line.startswith("[")
            try:
                text = texts.read(path).strip("\ufeff\x1a") if is_array else line
                value = json.loads(text, parse_int=number, parse_float=number, strict=False)
            except (ValueError, RecursionError) as error:
                value = BadFile(f"is not JSON ({error}); write one whole object on each line")
                if is_array:  # Not a matter for on_bad_file: it may hold any number of records.
                    raise DataError(f"{path}: {value}, or one whole array.") from error
            if is_array:
                yield from ((f"entry {n}", entry) for n, entry in enumerate(value, 1))
                return
            yield f"line {place}", value


def _answered(reader: Reader, record: dict[str, Any]) -> dict[str, Any]:
    """Put a stand-in in the field that a kind's `answer` names, so that none is needed or seen."""
    name = getattr(reader.dataset, "answer", None)
    return record | {name: _NO_ANSWER} if isinstance(name, str) else record


def one_sample_a_record(
    reader: Reader,
    files: dict[str, Path],
    read: Callable[[dict[str, Any], str | None], Item],
    numbers_as_text: bool = False,
) -> Iterator[Item | Rejected]:
    """`read` gets a record and its file's own split."""
    for name, split in splits_of(reader, files).items():
        if parquet.is_parquet(path := files[name]):
            records = ((f"row {n}", row) for n, row in enumerate(parquet.rows(path), 1))
        else:
            records = (entry for entry in _json_records(path, reader.texts, numbers_as_text))
        for row, (place, record) in enumerate(records, 1):
            try:
                if isinstance(record, BadFile):
                    raise record
                if not isinstance(record, dict):
                    raise BadFile("is not a JSON object")
                record = record if reader.needs_labels else _answered(reader, record)
                yield replace(read(record, split), origin=Origin(name, row))
            except BadFile as error:
                yield Rejected(f"{name}, {place}", str(error))


def field_of(record: dict[str, Any], name: str, setting: str) -> Any:
    """Look a field up. `choices.text` is the field `text` inside the field `choices`."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return field_of(record[outer], inner, setting)
    raise BadFile(f"has no field '{name}'; set the dataset's {setting}: {suggest(name, record)}")
