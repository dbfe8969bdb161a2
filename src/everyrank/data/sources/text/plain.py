"""Cuts a plain text file into samples, holding little more than one at a time."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from everyrank.utils.errors import BadFile
from everyrank.utils.text import TextOpener

BLOCK = 1 << 20
_SEPARATORS = {"paragraph": re.compile(r"\n\s*\n"), "line": re.compile(r"\n")}
_MARKS = "\ufeff\x1a"  # Of the byte order, and of the end of a DOS file.


def _blocks(path: Path, texts: TextOpener) -> Iterator[str]:
    """Yield the text without the marks at its ends."""
    held, has_begun = "", False
    with texts.open(path) as file:
        for block in iter(partial(file.read, BLOCK), ""):
            block = held + block if has_begun else block.lstrip(_MARKS)
            text = block.rstrip(_MARKS)
            held, has_begun = block[len(text) :], bool(block)
            yield text


def _checked(blocks: Iterator[str]) -> Iterator[str]:
    has_words = False
    for block in blocks:
        if "\0" in block:
            raise BadFile("holds zero bytes, so it is not text; remove it, or set encoding:")
        has_words = has_words or bool(block.strip())
        yield block
    if not has_words:
        raise BadFile("holds only white space")


def whole(path: Path, texts: TextOpener, longest: int) -> str:
    blocks, length = [], 0
    for block in _checked(_blocks(path, texts)):
        blocks.append(block)
        if (length := length + len(block)) > longest:
            raise BadFile(
                f"has over {longest:,} characters; cut it up with  sample_per: paragraph  or  "
                "sample_per: line , or raise limits.member_mb"
            )
    return "".join(blocks)


def _cut(blocks: Iterator[str], separator: re.Pattern[str]) -> Iterator[str]:
    rest, waiting, length = "", [], 0
    for block in blocks:
        waiting.append(block)
        if (length := length + len(block)) < len(rest):  # Or a long part is searched too often.
            continue
        text = "".join([rest, *waiting])
        # White space at the end may be the start of a separator.
        *found, last = separator.split(settled := text.rstrip())
        rest, waiting, length = last + text[len(settled) :], [], 0
        yield from found
    yield from separator.split("".join([rest, *waiting]))


def cut_up(path: Path, texts: TextOpener, unit: str) -> Iterator[str]:
    """Return the lines or paragraphs. A bad file raises here, before any of it is a sample."""
    for _ in _checked(_blocks(path, texts)):
        pass
    found = _cut(_blocks(path, texts), _SEPARATORS[unit])
    return (part.strip("\n") for part in found if part.strip())
