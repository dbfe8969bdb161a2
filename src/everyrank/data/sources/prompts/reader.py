"""Reads `kind: prompts`."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.base import Item, Reader, Source
from everyrank.data.sources.prompts.settings import Prompts
from everyrank.data.sources.records.base import find
from everyrank.data.sources.records.files import open_files
from everyrank.data.sources.records.samples import Fields, has_no_field, one_sample_a_record
from everyrank.data.sources.text.chats import chat_of, is_chat, messages_of
from everyrank.utils.errors import BadFile

_NO_ANSWER = "?"
_TERMS = range(1, 21)
_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}")


def item_of(fields: Sample, same_as: str, split: str | None = None) -> Item:
    identity = hashlib.sha256(same_as.encode(errors="backslashreplace")).hexdigest()
    return Item(fields, split, identity)


def small_sums() -> Iterator[tuple[str, int, str]]:
    """a + b and b + a have one identity, so that no held-out sum has been trained on."""
    for a, b in itertools.product(_TERMS, _TERMS):
        yield f"What is {a} + {b}?", a + b, str(sorted((a, b)))


def _text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float | Decimal):
        raise BadFile(f"its field '{name}' holds neither text nor a number")
    return str(value).strip()


def _part_of_question(record: Fields, name: str) -> str:
    value = record.field(name, "question")
    return "\n".join(_text(line, name) for line in (value if isinstance(value, list) else [value]))


def _names_in(wanted: str | tuple[str, ...]) -> Sequence[str]:
    return (_PLACEHOLDER.findall(wanted) or [wanted]) if isinstance(wanted, str) else wanted


def _question(record: Fields, wanted: str | tuple[str, ...]) -> str:
    names = _names_in(wanted)
    parts = {name: _part_of_question(record, name.strip()) for name in names}
    if not any(parts.values()):
        raise BadFile(f"its field '{names[0]}' is empty")
    if isinstance(wanted, str) and _PLACEHOLDER.search(wanted):
        return _PLACEHOLDER.sub(lambda match: parts[match[1]], wanted).strip()
    return "\n\n".join(filter(None, parts.values()))


def _chat(record: Fields, name: str) -> Sample:
    """A prompt that is a list of messages, as in TRL. Its question is the user's last one."""
    chat = chat_of(messages_of(record.field(name, "question"), record), record)
    asked = [message["content"] for message in chat["messages"] if message["role"] == "user"]
    if not asked or chat["messages"][-1]["role"] == "assistant":
        raise BadFile(f"its field '{name}' is a chat that does not end with a request to answer")
    return {"question": asked[-1]} | chat


class PromptsReader(Reader):
    dataset: Prompts

    def open_bundled(self) -> Source:
        return Source(
            item_of({"question": question, "answer": str(answer)}, identity)
            for question, answer, identity in small_sums()
        )

    def open_files(self, files: dict[str, Path]) -> Source:
        names = [name.strip() for name in _names_in(self.dataset.question)]
        names += ["prompt"] * (names == ["question"])
        lacking = partial(has_no_field, names[0], "Name its columns with  question:  and  answer:")
        # Numbers stay as they were written: 1.50 is an answer, not a float.
        self._files = open_files(self, files, names, lacking, numbers_as_text=True)
        return Source(one_sample_a_record(self, self._files, self._read), files_read=self._files)

    @cached_property
    def _any_has_answer(self) -> bool:
        """Then a record without one is a fault, and not a dataset without answers."""
        found = (values for file in self._files.values() for _, values in file.records())
        return any(isinstance(values, dict) and find("answer", values) for values in found)

    def _answer(self, record: Fields) -> Sample:
        name = self.dataset.answer
        if name is not None and not self.needs_labels:
            record.used.add(find(name, record) or name)
            return {"answer": _NO_ANSWER}
        if name is None or (name == "answer" and name not in record and not self._any_has_answer):
            return {}
        if not (answer := _text(record.field(name, "answer"), name)):
            raise BadFile(f"its field '{name}' is empty")
        return {"answer": answer}

    def _read(self, record: Fields, split: str | None) -> Item:
        wanted = self.dataset.question
        if wanted == "question" and wanted not in record and "prompt" in record:
            wanted = "prompt"
        if isinstance(wanted, str) and is_chat(record.get(wanted)):
            asked = _chat(record, wanted)
            return item_of(asked | self._answer(record), str(asked["messages"]), split)
        question = _question(record, wanted)
        return item_of({"question": question} | self._answer(record), question, split)
