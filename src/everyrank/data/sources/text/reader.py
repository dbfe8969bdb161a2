"""Reads `kind: text`."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from everyrank.data.sources import records
from everyrank.data.sources.base import (
    Item,
    Reader,
    Rejected,
    Source,
    by_content,
    check_size,
    or_rejected,
)
from everyrank.data.sources.listing import with_suffix
from everyrank.data.sources.named_splits import NamedSplits, splits_of_files
from everyrank.data.sources.text.chats import messages_of
from everyrank.data.sources.text.settings import Text
from everyrank.utils.errors import BadFile

_EXTENSIONS = ("txt", "text", "md", "rst")
_FIELDS = ("text", "messages", "conversations")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_SEPARATORS = {"paragraph": re.compile(r"\n\s*\n"), "line": re.compile(r"\n")}


def _source(items: Iterable[Item | Rejected], files_read: Collection[str] | None = None) -> Source:
    """Note whether there is any chat, which a task may not cut into rows as it does a document."""
    info = {"only_documents": True}

    def noting_chats() -> Iterator[Item | Rejected]:
        for item in items:
            if isinstance(item, Item) and "messages" in item.fields:
                info["only_documents"] = False
            yield item

    return Source(noting_chats(), info=info, files_read=files_read)


class TextReader(Reader):
    dataset: Text

    def open_bundled(self) -> Source:
        from everyrank.data.sources.text.python_docs import documents

        return _source(by_content({"text": text}, None, name) for name, text in documents())

    def open_files(self, files: dict[str, Path]) -> Source:
        extensions = self.dataset.extensions
        suffixes = (f".{name.lower().lstrip('.')}" for name in extensions or _EXTENSIONS)
        plain = {
            name: path
            for name, path in with_suffix(files, *suffixes).items()
            if not _ABOUT_THE_DATA.fullmatch(name)
        }
        # A .json file beside text files is far more often about them than the data itself.
        may_be_json = self.dataset.field or not plain
        chosen = records.record_files(files, ".jsonl", ".ndjson")
        chosen = chosen or (records.record_files(files, ".json") if may_be_json else {})
        if chosen and not extensions:
            items = records.one_sample_a_record(self, chosen, self._from_record)
            return _source(items, chosen)
        chosen = plain if len(files) > 1 else files
        return _source(self._from_files(chosen), chosen)

    def _from_record(self, record: dict[str, Any], split: str | None) -> Item:
        name = self.dataset.field or next((f for f in _FIELDS if record.get(f)), _FIELDS[0])
        value = records.field_of(record, name, "field")
        if isinstance(value, list) and value:
            return by_content({"messages": messages_of(value)}, split)
        if not isinstance(value, str) or not value.strip():
            raise BadFile(f"its field '{name}' holds neither text nor messages")
        return by_content({"text": value}, split)

    def _from_files(self, files: dict[str, Path]) -> Iterator[Item | Rejected]:
        splits = splits_of_files(files)
        # Among many documents, one called test.txt is no split.
        if self.dataset.sample_per == "file" and not all(map(NamedSplits(files, True).of, files)):
            splits = dict(zip(files, map(NamedSplits(files).of, files), strict=True))

        def read(name: str) -> list[Item] | Rejected:
            return or_rejected(name, lambda: self._from_file(name, files[name], splits[name]))

        for items in self.map(read, files):
            yield from [items] if isinstance(items, Rejected) else items

    def _from_file(self, name: str, path: Path, split: str | None) -> list[Item]:
        check_size(path, self.dataset.limits.member_bytes)
        text = self.texts.read(path).strip("\ufeff\x1a")
        if "\0" in text:
            raise BadFile("holds zero bytes, so it is not text; remove it, or set encoding:")
        if not text.strip():
            raise BadFile("holds only white space")
        separator = _SEPARATORS.get(self.dataset.sample_per)
        parts = [part.strip("\n") for part in separator.split(text)] if separator else [text]
        return [by_content({"text": part}, split, name) for part in parts if part.strip()]
