"""Finds the final answer in a completion or a reference. `equivalence` compares the two."""

import re
from decimal import Decimal

# A minus is a sign only where it cannot be a subtraction or a hyphen.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-)?\$?"
    r"(?P<digits>(\d{1,3}(,\d{3})+(?!\d)|\d{1,100})(\.\d{1,100})?|(?<![\w.])\.\d{1,100})"
    r"(/(?P<divisor>[1-9]\d{0,99}))?",
    re.ASCII,
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
# As in Pandoc, a dollar sign with a space inside it, or a digit after it, is money.
_MATH = (
    r"\$\$(?P<display>[^$]{1,500})\$\$|\\\[(?P<bracket>.{1,500}?)\\\]|\\\((?P<inline>.{1,500}?)\\\)"
    r"|(?<![\\\d])\$(?!\s)(?P<dollar>[^$\n]{1,500})(?<![\s\\])\$(?!\d)"
    r"|(?<!\S)(?P<bare>\S{0,80}(?:\\[a-zA-Z]{2}|[\^√π])\S{0,80})"
)
_CANDIDATE = re.compile(rf"{_MATH}|{NUMBER.pattern}(?:\s?%)?", re.ASCII | re.DOTALL)
_ANSWER_IS = re.compile(r"answer(?: is:?|:)[\s*]*", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>([^<]*(?:<(?!/?answer>)[^<]*)*)</answer>")
_CHOICE = re.compile(r"\(?([A-J])[):.](?!\w|,?\s*(?:or|and)\b)")
# 2e-1 may be twice Euler's number, less one.
_SCIENTIFIC = re.compile(r"(?<![\w.])\d{1,20}(\.\d{1,20})?(e[-+]\d\d|E[-+]?\d\d?|e\d\d?)\b")
_HEDGE = re.compile(r",?\s+or\s+[-$\\\d]")
_HEADING = re.compile(r"[\s*]*(?:(?:step|part|case)\b|\d+[.):] +\w[^\n]*\n\s*\S)", re.IGNORECASE)
_LATEX_WORDS = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[a-z]{3}\s+[a-z]{2}|[a-z]{2}\s+[a-z]{3}|\bis\s|answer:", re.IGNORECASE)
_SPELLINGS = (("{,}", ","), ("\\,", ""), ("\\!", ""), ("\\$", "$"), ("\u2212", "-"), ("$-", "-"))


def _after_thinking(text: str) -> str:
    text = text.rpartition("</think>")[2]
    for spelling, plain in _SPELLINGS:
        # "$-" is money before a sign in $-5, and opens a formula in $-x$.
        if spelling != "$-" or text.count("$") == 1:
            text = text.replace(spelling, plain)
    return _SCIENTIFIC.sub(lambda number: f"{Decimal(number[0]):f}", text)


def _last_box(text: str) -> str | None:
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
    return None


def _content(candidate: re.Match[str]) -> str:
    formulas = candidate.group("display", "bracket", "inline", "dollar", "bare")
    return next(filter(None, formulas), candidate[0]).strip()


def _first_sentence(text: str) -> str:
    return re.split(r"\.\s|\n", text, maxsplit=1)[0]


def _answering_part(text: str) -> str:
    text = _after_thinking(text)
    return [text, *_TAGGED.findall(text)][-1].strip()


def last_words(text: str) -> list[str]:
    """Return those of the sentence with "the answer is", or else of the whole completion."""
    *before, rest = _ANSWER_IS.split(_answering_part(text))
    return re.findall(r"\w+", (_first_sentence(rest) if before else rest).casefold())


def _in_prose(text: str) -> str | None:
    """Return the number or formula right after "the answer is", or else the last one."""
    for phrase in reversed(list(_ANSWER_IS.finditer(text))):
        sentence = _first_sentence(text[phrase.end() :])
        if (first := _CANDIDATE.match(sentence)) and "=" not in sentence[first.end() :]:
            hedges = _HEDGE.match(sentence, first.end())
            return sentence if hedges else _content(first)
    candidates = list(_CANDIDATE.finditer(text))
    return _content(candidates[-1]) if candidates else None


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(_LATEX_WORDS.sub("|", text)))


def _after_hashes(text: str) -> str | None:
    """GSM8K marks its answer with ####, and so does Markdown a heading."""
    _, mark, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    if not mark or not line or _HEADING.match(rest):
        return None
    if line[0].isalpha() and below:
        return None
    if _is_prose(line) and (first := _CANDIDATE.search(line)) and not _HEDGE.search(line):
        return _content(first)
    return line.strip()


def marked(text: str) -> str | None:
    """Return what is in the last `\\boxed{}`, or else what follows the last `####`."""
    text = _after_thinking(text)
    return _last_box(text) or _after_hashes(text)


def of_reference(text: str) -> str:
    """A reference is an answer, or a worked solution that ends in one."""
    if (answer := marked(text)) is not None:
        return answer
    text = _after_thinking(text).strip()
    return (_in_prose(text) if _is_prose(text) else None) or text


def of_completion(text: str, is_number: bool) -> list[str]:
    """Return the ways to read its final answer, given whether the reference is a plain number."""
    if (answer := marked(text)) is not None:
        return [answer]
    text = _answering_part(text)
    readings = [_in_prose(text)]
    if not is_number:  # A word or a formula such as (1, 8) needs no delimiters.
        *before, rest = _ANSWER_IS.split(text)
        if before:
            choice = _CHOICE.match(rest)
            readings += [rest.partition("\n")[0], _first_sentence(rest), choice and choice[1]]
        else:
            readings.append(text)
    return [reading for reading in readings if reading]
