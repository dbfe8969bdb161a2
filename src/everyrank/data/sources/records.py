"""Files that hold many records each: JSON Lines, a JSON array, Parquet, or CSV."""

import csv
import datetime
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from everyrank.data.sources import json_array, parquet
from everyrank.data.sources.base import BadCell, Item, Origin, Reader, Rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.delimited import DELIMITERS
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.named_splits import splits_of_files, without_split_words
from everyrank.data.sources.parts import EVERY_RECORD
from everyrank.utils.compression import compression_of, plain_name
from everyrank.utils.errors import BadFile, DataError, suggest
from everyrank.utils.progress import echo
from everyrank.utils.text import TextOpener

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
_MOST_NAMES_SHOWN = 12
_LONGEST_CELL = 2**31 - 1
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


class Number(str):
    """A JSON number as it was written."""


class Fields(dict[str, Any]):
    """One record. It notes what is read from it, so that the rest can be reported."""

    def __init__(self, values: dict[str, Any], is_from_parquet: bool) -> None:
        super().__init__(values)
        self.is_from_parquet = is_from_parquet
        self.used: set[str] = set()
        self.unused_in_messages: set[str] = set()
        self.unknown_roles: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self or isinstance(self.get(name.partition(".")[0]), dict)

    def field(self, name: str, setting: str) -> Any:
        """`setting` is the dataset's key that names the field."""
        value = field_of(self, name, setting)
        self.used.add(name if name in self else name.partition(".")[0])
        return value

    def first_of(self, *names: str) -> Any:
        """Return the first of these optional fields that has a value."""
        name = next((name for name in names if not _is_empty(self.get(name))), None)
        return name and self.field(name, "")


def _is_empty(value: Any) -> bool:
    return value in (None, "", [], {}) or (isinstance(value, float) and math.isnan(value))


def as_json(value: Any) -> Any:
    """Return a field's value in JSON's own types."""
    if isinstance(value, Number | Decimal):
        return json.loads(str(value))
    if isinstance(value, dict):
        return {str(key): as_json(entry) for key, entry in value.items()}
    if isinstance(value, list) and value and all(type(e) is tuple and len(e) == 2 for e in value):
        return as_json(dict(value))  # A map of Parquet's.
    if isinstance(value, list | tuple):
        return [as_json(entry) for entry in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadFile(f"holds a value of the type {type(value).__name__}, which JSON does not have")


def record_files(files: dict[str, Path], *suffixes: str) -> dict[str, Path]:
    """Return the files of those text formats, or else Parquet, which is often a copy of them."""
    found = {
        name: path
        for name, path in with_suffix(files, *suffixes).items()
        if PurePosixPath(name).name not in _HUB_METADATA
    }
    return found or with_suffix(files, *parquet.SUFFIXES)


def chosen_files(
    reader: Reader, files: dict[str, Path], choose: Callable[[dict[str, Path]], dict[str, Path]]
) -> dict[str, Path]:
    """Return the files to read, or the only one. `choose` sees `a.jsonl.gz` as `a.jsonl`."""
    if len(files) == 1:
        return files
    plain = {name: path for name, path in files.items() if not compression_of(name)}
    names = {name: name for name in plain}
    for name in files:
        if not plain_name(name).lower().endswith(parquet.SUFFIXES):
            names.setdefault(plain_name(name), name)  # Two forms of one file count once.
    found = choose({name: files[names[name]] for name in sorted(names)})
    found = {names[name]: path for name, path in found.items()}
    more = [name for name in found if name not in plain]
    # The first releases read only the plain ones, and their studies must keep their samples.
    if more and not reader.dataset.read_compressed and (found_plain := choose(plain)):
        advice = (
            f"{abridged(more)}: passed over, since plain files lie beside them "
            f"({abridged(found_plain, 1)}). To read them, add  read_compressed: true"
        )
        echo(advice)  # Now too, in case the plain files are no data, and fail.
        reader.warnings.append(advice)
        return found_plain
    return found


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


def _json_records(
    path: Path, texts: TextOpener, numbers_as_text: bool, wanted: range
) -> Iterator[tuple[str, Any]]:
    """Yield each record's place and its value, or the error that it gave."""
    number = Number if numbers_as_text else None
    decoder = json.JSONDecoder(parse_int=number, parse_float=number, strict=False)
    with texts.open(path) as file:
        is_array = json_array.first_text(file).startswith("[")
    with texts.open(path) as file:
        yield from _entries(path, file, decoder) if is_array else _lines(file, decoder, wanted)


def _not_json(error: Exception) -> BadFile:
    return BadFile(f"is not JSON ({error}); write one whole object on each line")


def _lines(file: TextIO, decoder: json.JSONDecoder, wanted: range) -> Iterator[tuple[str, Any]]:
    lines = ((place, line.strip(json_array.AROUND)) for place, line in enumerate(file, 1))
    for index, (place, line) in enumerate(pair for pair in lines if pair[1]):
        try:
            value = decoder.decode(line) if index in wanted else None
        except (ValueError, RecursionError) as error:
            value = _not_json(error)
        yield f"line {place}", value


def _entries(path: Path, file: TextIO, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    place = 0
    try:
        for place, value in enumerate(json_array.entries(file, decoder), 1):
            yield f"entry {place}", value
    except (ValueError, RecursionError) as error:
        # Not a matter for on_bad_file: it may hold any number of records.
        raise DataError(
            f"{path}: entry {place + 1:,} {_not_json(error)}, or one whole array."
        ) from error


def _csv_delimiter(path: Path, texts: TextOpener) -> str:
    """Go by the header alone, since the cells are full of commas."""
    with texts.open(path) as file:
        return max(DELIMITERS, key=file.readline().count)


def _csv_records(path: Path, texts: TextOpener) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_LONGEST_CELL)
    with texts.open(path) as file:
        rows = csv.reader(file, delimiter=_csv_delimiter(path, texts), strict=True)
        try:
            header, line = [name.strip() for name in next(rows, [])], rows.line_num + 1
            for cells in rows:
                if any(cells) and len(cells) == len(header):
                    yield f"line {line}", dict(zip(header, cells, strict=True))
                elif any(map(str.strip, cells)):
                    fault = f"has {len(cells)} cells, and the header {len(header)}; quote its text"
                    yield f"line {line}", BadFile(fault)
                line = rows.line_num + 1
        except csv.Error as error:  # Not a matter for on_bad_file: a quote can hide many rows.
            raise DataError(
                f"{path}, line {rows.line_num}: is not CSV ({error}). Put each text in quotes, and "
                "double the quotes inside it."
            ) from error


def csv_files_with(
    files: dict[str, Path], texts: TextOpener, names: Collection[str]
) -> dict[str, Path]:
    """Return the CSV files, if the header of one of them has one of these names."""
    found = with_suffix(files, *CSV_SUFFIXES)
    for path in filter(Path.is_file, found.values()):
        with texts.open(path) as file:
            header = file.readline()
        if any(name.strip('" \n') in names for name in header.split(_csv_delimiter(path, texts))):
            return found
    return {}


def records_in(
    path: Path, texts: TextOpener, numbers_as_text: bool = False, wanted: range = EVERY_RECORD
) -> Iterator[tuple[str, Any]]:
    """The value of a record that is not at one of the `wanted` places means nothing."""
    if parquet.is_parquet(path):
        return ((f"row {n}", row) for n, row in enumerate(parquet.rows(path), 1))
    if plain_name(path.name).lower().endswith(CSV_SUFFIXES):
        return _csv_records(path, texts)
    return _json_records(path, texts, numbers_as_text, wanted)


def _count_records(path: Path, texts: TextOpener) -> int:
    return sum(1 for _ in records_in(path, texts, wanted=range(0)))


def _kept(reader: Reader, record: Fields) -> dict[str, Any]:
    """Files to predict for may lack such a field, as they lack a label."""
    return {
        name: as_json(record.field(name, "keep"))
        if reader.needs_labels or record.has(name)
        else None
        for name in getattr(reader.dataset, "keep", ())
    }


def one_sample_a_record(
    reader: Reader,
    files: dict[str, Path],
    read: Callable[[Fields, str | None], Item],
    numbers_as_text: bool = False,
) -> Iterator[Item | Rejected]:
    """`read` gets a record and its file's own split. The fields under `keep` are added here."""
    seen, splits = reader.seen, splits_of(reader, files)
    for name, span in reader.part.ranges(files).items():
        path, partition, split = files[name], parquet.partition_of(name), splits[name]
        is_from_parquet = parquet.is_parquet(path)
        wanted = span.of_records(partial(_count_records, path, reader.texts))
        found = enumerate(records_in(path, reader.texts, numbers_as_text, wanted), 1)
        for row, (place, values) in itertools.islice(found, wanted.start, wanted.stop):
            try:
                if isinstance(values, BadFile):
                    raise values
                if not isinstance(values, dict):
                    raise BadFile("is not a JSON object")
                record = Fields(partition | values, is_from_parquet)
                item = read(record, split)
                fields = item.fields | _kept(reader, record)
            except BadFile as error:
                yield Rejected.of(f"{name}, {place}", error)
                continue
            seen["fields"].update(key for key in values if not _is_empty(values[key]))
            for topic in ("used", "unused_in_messages", "unknown_roles"):
                seen[topic].update(getattr(record, topic))
            yield replace(item, fields=fields, origin=Origin(name, row), record=record)
    reader.warnings += _warnings(reader)


def _quoted(names: list[str]) -> str:
    return abridged(map(repr, names), _MOST_NAMES_SHOWN)


def _warnings(reader: Reader) -> Iterator[str]:
    seen, to_split_by = reader.seen, getattr(reader.dataset.split, "columns", ())
    used = {*seen["used"], *to_split_by, *(name.partition(".")[0] for name in to_split_by)}
    if unused := [name for name in seen["fields"] if name and name not in used]:
        yield (
            f"these fields of the records were not used: {_quoted(unused)}. To pass one on to "
            "tasks and rewards, list it under the dataset's keep."
        )
    if keys := sorted(seen["unused_in_messages"]):
        yield f"these keys of the messages were not used: {_quoted(keys)}."
    if roles := sorted(seen["unknown_roles"]):
        yield (
            f"messages of the unknown roles {_quoted(roles)} are context, and have no "
            "loss. If the model is to learn them, give them the role assistant."
        )


def field_of(record: dict[str, Any], name: str, setting: str) -> Any:
    """Look a field up. `choices.text` is the field `text` inside the field `choices`."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return field_of(record[outer], inner, setting)
    advice = f"set the dataset's {setting}: {suggest(name, record)}"
    raise BadCell(f"has no field '{name}'; {advice}", name)
