"""Makes a sample of each record, for `text` and `prompts`, and reports what was not used."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from everyrank.data.sources.base import BadCell, Item, Origin, Reader, Rejected
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.records.arrow import ArrowFile
from everyrank.data.sources.records.base import RecordFile, find
from everyrank.data.sources.records.files import splits_of
from everyrank.data.sources.records.json_file import JsonFile, as_json
from everyrank.utils.errors import BadFile, suggest
from everyrank.utils.findings.reading import BROKEN_CHARACTERS, UNKNOWN_ROLES, UNUSED_FIELDS

_MOST_NAMES_SHOWN = 12


class Fields(dict[str, Any]):
    """One record, whose names are matched as `find` does. It notes what is read from it."""

    def __init__(self, values: dict[str, Any], has_padding: bool) -> None:
        super().__init__(values)
        self.has_padding = has_padding
        """Whether each dict has the keys of all the others, as nulls."""
        self._names = tuple(values)
        self.used: set[str] = set()
        self.unused_in_messages: set[str] = set()
        self.unknown_roles: set[str] = set()

    def __missing__(self, name: str) -> Any:
        if (own := find(name, self._names)) is None:
            raise KeyError(name)
        return self[own]

    def __contains__(self, name: Any) -> bool:
        return find(name, self._names) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return default if (own := find(name, self._names)) is None else self[own]

    def has(self, name: str) -> bool:
        return name in self or isinstance(self.get(name.partition(".")[0]), dict)

    def field(self, name: str, setting: str) -> Any:
        """`choices.text` is `text` inside `choices`. `setting` is the key that names the field."""
        if own := find(name, self._names):
            self.used.add(own)
            return self[own]
        outer, _, inner = name.partition(".")
        if inner and isinstance(self.get(outer), dict):
            return Fields(self.field(outer, setting), self.has_padding).field(inner, setting)
        advice = f"set the dataset's {setting}: {suggest(name, self)}"
        raise BadCell(f"has no field '{name}'; {advice}", name)

    def first_of(self, *names: str) -> Any:
        """Return the first of these optional fields that has a value."""
        name = next((name for name in names if not _is_empty(self.get(name))), None)
        return name and self.field(name, "")


def _is_empty(value: Any) -> bool:
    return value in (None, "", [], {}) or value != value


def _quoted(names: Any) -> str:
    return abridged(map(repr, filter(None, names)), _MOST_NAMES_SHOWN)


def has_no_field(name: str, advice: str, file: RecordFile) -> str:
    return f"{file.path}: has no column or field '{name}', but {_quoted(file.columns)}. {advice}"


def _kept(reader: Reader, record: Fields) -> dict[str, Any]:
    """Files to predict for may lack such a field, as they lack a label."""
    names = reader.dataset.keep
    present = (name for name in names if reader.needs_labels or record.has(name))
    return dict.fromkeys(names) | {name: as_json(record.field(name, "keep")) for name in present}


def one_sample_a_record(
    reader: Reader,
    files: dict[str, RecordFile],
    read: Callable[[Fields, str | None], Item],
    followed_by: Mapping[str, Path] = MappingProxyType({}),
) -> Iterator[Item | Rejected]:
    """`read` gets a record and its file's own split. The fields under `keep` are added here.

    `followed_by` are the source's other files, which count where it is cut into parts.
    """
    seen, splits = reader.seen, splits_of(reader, files)
    spans = reader.part.ranges({**{name: own.path for name, own in files.items()}, **followed_by})
    for name, file in files.items():
        if (span := spans.get(name)) is None:
            continue
        places = span.of_records(lambda: sum(1 for _ in file.records(range(0))))  # noqa: B023
        found = itertools.islice(enumerate(file.records(places), 1), places.start, places.stop)
        for row, (number, values) in found:
            try:
                if isinstance(values, BadFile):
                    raise values
                record = Fields(file.partition | values, isinstance(file, ArrowFile))
                item = read(record, splits[name])
                fields = item.fields | _kept(reader, record)
            except BadFile as error:
                yield Rejected.of(f"{name}, {file.unit} {number}", error)
                continue
            if isinstance(file, JsonFile) and number in file.mended:
                seen["mended"][name] += 1
            for key in values.keys() - record.used:
                seen["unused"][key] += not _is_empty(values[key])
            for topic in ("unused_in_messages", "unknown_roles"):
                if names := getattr(record, topic):
                    seen[topic].update(names)
            yield replace(item, fields=fields, origin=Origin(name, row), record=record)
    _report(reader)


def _report(reader: Reader) -> None:
    seen, unused = reader.seen, sorted(filter(None, +reader.seen["unused"]))
    names = reader.dataset.split.columns
    to_split_by = {find(part, unused) for name in names for part in (name, name.partition(".")[0])}
    if unused := [name for name in unused if name not in to_split_by]:
        UNUSED_FIELDS.report(
            f"these fields of the records were not used: {_quoted(unused)}. To pass one on to "
            "tasks and rewards, list it under the dataset's keep."
        )
    if keys := sorted(seen["unused_in_messages"]):
        UNUSED_FIELDS.report(f"these keys of the messages were not used: {_quoted(keys)}.")
    if roles := sorted(seen["unknown_roles"]):
        UNKNOWN_ROLES.report(
            f"messages of the unknown roles {_quoted(roles)} are context, and have no loss. If "
            "the model is to learn them, give them the role assistant."
        )
    if mended := seen["mended"]:
        BROKEN_CHARACTERS.report(
            f"{mended.total():,} records of {abridged(mended)} hold half of a character, such as "
            "an emoji. It was replaced by U+FFFD."
        )
