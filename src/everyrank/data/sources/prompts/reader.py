"""Reads `kind: prompts`."""

import hashlib
import itertools
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from everyrank.data.sources import records
from everyrank.data.sources.base import Item, Reader, Source
from everyrank.data.sources.prompts.settings import Prompts
from everyrank.utils.errors import BadFile

_TERMS = range(1, 21)
_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}")


def _item(question: str, answer: str, same_as: str, split: str | None = None) -> Item:
    identity = hashlib.sha256(same_as.encode(errors="backslashreplace")).hexdigest()
    return Item({"question": question, "answer": answer}, split, identity)


def _text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float | Decimal):
        raise BadFile(f"its field '{name}' holds neither text nor a number")
    return str(value).strip()


def _part_of_question(record: dict[str, Any], name: str) -> str:
    value = records.field_of(record, name, "question")
    return "\n".join(_text(line, name) for line in (value if isinstance(value, list) else [value]))


def _question(record: dict[str, Any], wanted: str | tuple[str, ...]) -> str:
    names = (_PLACEHOLDER.findall(wanted) or [wanted]) if isinstance(wanted, str) else wanted
    parts = {name: _part_of_question(record, name.strip()) for name in names}
    if not any(parts.values()):
        raise BadFile(f"its field '{names[0]}' is empty")
    if isinstance(wanted, str) and _PLACEHOLDER.search(wanted):
        return _PLACEHOLDER.sub(lambda match: parts[match[1]], wanted).strip()
    return "\n\n".join(filter(None, parts.values()))


class PromptsReader(Reader):
    dataset: Prompts

    def open_bundled(self) -> Source:
        # a + b and b + a fall in the same split, so that no held-out sum has been trained on.
        return Source(
            _item(f"What is {a} + {b}?", str(a + b), same_as=str(sorted((a, b))))
            for a, b in itertools.product(_TERMS, _TERMS)
        )

    def open_files(self, files: dict[str, Path]) -> Source:
        chosen = records.record_files(files, *records.JSON_SUFFIXES) if len(files) > 1 else files
        # Numbers stay as they were written: 1.50 is an answer, not a float.
        items = records.one_sample_a_record(self, chosen, self._read, numbers_as_text=True)
        return Source(items, files_read=chosen)

    def _read(self, record: dict[str, Any], split: str | None) -> Item:
        question, name = _question(record, self.dataset.question), self.dataset.answer
        if not (answer := _text(records.field_of(record, name, "answer"), name)):
            raise BadFile(f"its field '{name}' is empty")
        return _item(question, answer, question, split)
