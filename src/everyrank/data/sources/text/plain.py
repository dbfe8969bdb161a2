"""Cuts a plain text file into samples, holding little more than one at a time."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from everyrank.data.sources.base import Blank
from everyrank.utils.errors import BadFile
from everyrank.utils.text import AROUND, TextOpener

_BLANK = "is blank"


def _joined(texts: Iterable[str], between: str, longest: int, advice: str) -> str:
    kept, length = [], 0
    for text in texts:
        kept.append(text)
        if (length := length + len(text)) > longest:
            raise BadFile(f"has a text of over {longest:,} characters; {advice}")
    return between.join(kept)


def whole(path: Path, texts: TextOpener, longest: int) -> str:
    advice = "cut it up with  sample_per: paragraph  or  line , or raise limits.member_mb"
    if not (text := _joined(texts.blocks(path), "", longest, advice).strip(AROUND)).strip():
        raise Blank(_BLANK)
    return text


def parts(texts: TextOpener, unit: str, longest: int, path: Path) -> Iterator[str]:
    """Yield the lines or the paragraphs."""
    runs = texts.lines(path, longest)
    lines = (line.strip(AROUND) for _, text in runs for line in text.split("\n")[:-1])
    advice = "use  sample_per: line , or raise limits.line_mb"
    for has_words, group in itertools.groupby(lines, lambda line: bool(line.strip())):
        if has_words and unit == "line":
            yield from group
        elif has_words:
            yield _joined(group, "\n", longest, advice)


def count_and_digest(texts: Iterable[str]) -> tuple[int, bytes]:
    count, digest = 0, hashlib.sha256()
    for text in texts:
        count += 1
        digest.update(text.encode())
    if not count:
        raise Blank(_BLANK)
    return count, digest.digest()
