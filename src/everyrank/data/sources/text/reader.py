"""Reads `kind: text`."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from everyrank.data.shards.codec import Sample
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
from everyrank.data.sources.text import plain
from everyrank.data.sources.text.chats import chat_of, is_chat, messages_of
from everyrank.data.sources.text.settings import Text
from everyrank.utils.compression import plain_name
from everyrank.utils.errors import BadFile, DataError

_EXTENSIONS = ("txt", "text", "md", "rst")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_FIELDS = ("text", *_CHAT_FIELDS, "completion")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)


def _source(
    reader: Reader, items: Iterable[Item | Rejected], files_read: Collection[str] | None = None
) -> Source:
    """Note whether there is any chat, which a task may not cut into rows as it does a document."""
    info, of_chats = {"only_documents": True}, reader.seen["chat_fields"]

    def noting_chats() -> Iterator[Item | Rejected]:
        for item in items:
            if isinstance(item, Item):
                of_chats.update(item.fields.keys() & {"messages", "loss_from"})
            yield item
        info["only_documents"] = not of_chats

    return Source(noting_chats(), info=info, files_read=files_read)


def _default_field(record: records.Fields) -> str | None:
    """None stands for TRL's `prompt` and `completion`."""
    found = [name for name in _FIELDS if record.get(name)]
    chat = next((name for name in _CHAT_FIELDS if is_chat(record.get(name))), None)
    if chat and "text" in found:
        raise BadFile(
            f"has both 'text' and '{chat}'; choose one with the dataset's key  field: {chat}  or  "
            "field: text"
        )
    if found[:1] == ["completion"] and "prompt" in record:
        return None
    return found[0] if found and found != ["completion"] else "text"


def _prompt_and_completion(record: records.Fields) -> Sample:
    """As in TRL, two strings are joined as they are, and only the completion has a loss."""
    prompt, completion = record.field("prompt", "field"), record.field("completion", "field")
    if not is_chat(prompt) and not is_chat(completion):
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise BadFile("its prompt and completion hold neither text nor messages")
        if not record.first_of("system", "system_prompt", "tools"):
            return {"text": prompt + completion, "loss_from": len(prompt)}
    asked, answered = (
        messages_of(value if is_chat(value) else [{"role": role, "content": value}], record)
        for role, value in (("user", prompt), ("assistant", completion))
    )
    asked = [m | {"weight": 0} if m["role"] == "assistant" else m for m in asked]
    return chat_of([*asked, *answered], record)


class TextReader(Reader):
    dataset: Text

    def open_bundled(self) -> Source:
        from everyrank.data.sources.text.python_docs import documents

        return _source(self, (by_content({"text": text}, None, name) for name, text in documents()))

    @property
    def _field_names(self) -> tuple[str, ...]:
        return (self.dataset.field,) if self.dataset.field else _FIELDS

    def _plain_files(self, files: dict[str, Path]) -> dict[str, Path]:
        extensions = self.dataset.extensions or _EXTENSIONS
        found = with_suffix(files, *(f".{name.lower().lstrip('.')}" for name in extensions))
        return {name: path for name, path in found.items() if not _ABOUT_THE_DATA.fullmatch(name)}

    def _record_files(self, files: dict[str, Path]) -> dict[str, Path]:
        if self.dataset.extensions:
            return {}
        found = records.record_files(files, ".jsonl", ".ndjson")
        # A .json file beside text files is far more often about them than the data itself.
        if not found and (self.dataset.field or not self._plain_files(files)):
            found = records.record_files(files, ".json")
            return found or records.csv_files_with(files, self.texts, self._field_names)
        return found

    def open_files(self, files: dict[str, Path]) -> Source:
        chosen = records.chosen_files(
            self, files, lambda among: self._record_files(among) or self._plain_files(among)
        )
        unpacked = {plain_name(name): path for name, path in chosen.items()}
        if self._record_files(unpacked):
            items = records.one_sample_a_record(self, chosen, self._from_record)
            return _source(self, items, chosen)
        for name in () if self.dataset.extensions else with_suffix(unpacked, *records.CSV_SUFFIXES):
            self.warnings.append(
                f"{name} is read as plain text, since its first line names no column "
                f"'{self._field_names[0]}'. To make each row a sample, name the column in the "
                "dataset's field."
            )
        if self.dataset.keep:
            raise DataError(
                f"{self.dataset.source}: is read as plain text, which has no fields to keep. "
                "Remove keep, or for a CSV file, name the text's column with the dataset's field."
            )
        return _source(self, self._from_files(chosen), chosen)

    def _from_record(self, record: records.Fields, split: str | None) -> Item:
        name = self.dataset.field or _default_field(record)
        if name is None:
            return by_content(_prompt_and_completion(record), split)
        value = record.field(name, "field")
        is_list = isinstance(value, list) and bool(value)
        looks_like_list = name in _CHAT_FIELDS and str(value).lstrip().startswith("[")
        if is_list or looks_like_list or (name != "text" and is_chat(value)):
            return by_content(chat_of(messages_of(value, record), record), split)
        if not isinstance(value, str) or not value.strip():
            raise BadFile(f"its field '{name}' holds neither text nor messages")
        return by_content({"text": value}, split)

    def _from_files(self, files: dict[str, Path]) -> Iterator[Item | Rejected]:
        splits = splits_of_files(files)
        if self.dataset.sample_per != "file":
            return self._cut_up(files, splits)
        # Among many documents, one called test.txt is no split.
        names = list(map(plain_name, files))
        if not all(map(NamedSplits(names, True).of, names)):
            splits = dict(zip(files, map(NamedSplits(names).of, names), strict=True))

        def read(name: str) -> Item:
            check_size(files[name], sys.maxsize)
            text = plain.whole(files[name], self.texts, self.dataset.limits.member_bytes)
            return by_content({"text": text}, splits[name], plain_name(name))

        return self.map(
            lambda name: or_rejected(name, partial(read, name)), self.part.whole_files(files)
        )

    def _cut_up(
        self, files: dict[str, Path], splits: dict[str, str | None]
    ) -> Iterator[Item | Rejected]:
        def texts_of(path: Path) -> Iterator[str]:
            check_size(path, sys.maxsize)
            return plain.cut_up(path, self.texts, self.dataset.sample_per)

        for name in self.part.whole_files(files):
            found = or_rejected(name, partial(texts_of, files[name]))
            if isinstance(found, Rejected):
                yield found
            else:
                source = plain_name(name)
                yield from (by_content({"text": text}, splits[name], source) for text in found)
