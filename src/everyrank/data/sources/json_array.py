"""The entries of a file that is one JSON array, without holding the array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

BLOCK = 1 << 20
AROUND = "\ufeff\x1a \t\n"
"""What editors leave around JSON."""
_SPACE = re.compile(r"[ \t\n]*")
_AFTER_AN_ENTRY = re.compile(r"[ \t\n]*([,\]])")
_LONGEST_TOKEN = 16


def first_text(file: TextIO) -> str:
    """Return the next part of the file, from its first character that counts."""
    while (block := file.read(BLOCK)) and not block.lstrip(AROUND):
        pass
    return block.lstrip(AROUND)


def _entry(decoder: json.JSONDecoder, text: str, start: int) -> tuple[Any, re.Match[str]]:
    value, end = decoder.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
    if after := _AFTER_AN_ENTRY.match(text, end):
        return value, after
    raise json.JSONDecodeError("Expecting ',' or ']'", text, len(text) - len(text[end:].lstrip()))


def entries(file: TextIO, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Raise ValueError at the first entry that is not JSON."""
    text, start, mark = first_text(file)[1:].lstrip(" \t\n") or first_text(file), 0, ","
    if text.startswith("]"):
        start, mark = 1, "]"
    while mark == ",":
        try:
            value, after = _entry(decoder, text, start)
        except json.JSONDecodeError as error:
            may_go_on = error.pos > len(text) - _LONGEST_TOKEN or "Unterminated" in error.msg
            # Twice as much each time, so that a long entry is not parsed over and over.
            if not (may_go_on and (more := file.read(max(BLOCK, len(text) - start)))):
                raise ValueError(f"{error.msg}: {text[error.pos : error.pos + 30]!r}") from error
            text, start = text[start:] + more, 0
            continue
        start, mark = after.end(), after[1]
        yield value
    if text[start:].strip(AROUND) or first_text(file):
        raise ValueError("more follows the end of the array")
