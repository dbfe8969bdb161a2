"""Reads `kind: prompts`."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from everyrank.errors import BadFile, DataError, suggest
from everyrank.sources.base import Item, Reader, Rejected, Source
from everyrank.sources.listing import with_suffix
from everyrank.sources.own_splits import OwnSplits
from everyrank.sources.prompts.settings import Prompts
from everyrank.text import Texts

_TERMS = range(1, 21)


def _item(question: str, answer: str, same_as: str, split: str | None = None) -> Item:
    identity = hashlib.sha256(same_as.encode(errors="backslashreplace")).hexdigest()
    return Item({"question": question, "answer": answer}, split, identity)


def _parse(text: str) -> Any:
    # Numbers stay as they were written: 1.50 is an answer, not a float.
    return json.loads(text, parse_int=str, parse_float=str, strict=False)


def _records(path: Path, texts: Texts) -> Iterator[tuple[str, Any]]:
    """Yield each record's place and its value, or the error that it gave."""
    with texts.open(path) as file:
        lines = ((number, line.strip("\ufeff\x1a \t\n")) for number, line in enumerate(file, 1))
        for index, (number, line) in enumerate(pair for pair in lines if pair[1]):
            is_array = index == 0 and line.startswith("[")
            try:
                value = _parse(texts.read(path) if is_array else line)
            except (ValueError, RecursionError) as error:
                value = BadFile(f"is not JSON ({error}); write one whole object on each line")
            if is_array:
                entries = value if isinstance(value, list) else [value]
                yield from ((f"entry {n}", entry) for n, entry in enumerate(entries, 1))
                return
            yield f"line {number}", value


def _field(record: Any, name: str, setting: str) -> str:
    if isinstance(record, BadFile):
        raise record
    if not isinstance(record, dict):
        raise BadFile("is not a JSON object")
    if name not in record:
        raise BadFile(
            f"has no field '{name}'; set the dataset's {setting}: {suggest(name, record)}"
        )
    if not isinstance(record[name], str) or not record[name].strip():
        raise BadFile(f"its field '{name}' holds neither text nor a number")
    return str(record[name]).strip()


class PromptsReader(Reader):
    dataset: Prompts

    def open_bundled(self) -> Source:
        # a + b and b + a fall in the same split, so that no held-out sum has been trained on.
        return Source(
            _item(f"What is {a} + {b}?", str(a + b), same_as=str(sorted((a, b))))
            for a, b in itertools.product(_TERMS, _TERMS)
        )

    def open_files(self, files: dict[str, Path]) -> Source:
        chosen = with_suffix(files, ".jsonl", ".ndjson", ".json") if len(files) > 1 else files

        def items() -> Iterator[Item | Rejected]:
            own_splits = OwnSplits(chosen, by_file_name=True)
            for name, path in chosen.items():
                if not path.is_file():
                    raise DataError(f"{path}: is a link to nothing. Mend or remove it.")
                split = own_splits.of(name)
                for place, record in _records(path, self.texts):
                    try:
                        question = _field(record, self.dataset.question, "question")
                        yield _item(
                            question, _field(record, self.dataset.answer, "answer"), question, split
                        )
                    except BadFile as error:
                        yield Rejected(f"{name}, {place}", str(error))

        return Source(items())
