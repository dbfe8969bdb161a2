"""Whether two answers are the same, by math-verify.

Its time-outs are off, since they would make a score depend on the machine. An answer that could
take long is told by its size instead, and is compared as text.
"""

import logging
import math
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy

from everyrank.tasks.language.answers import NUMBER
from everyrank.utils.errors import require

_LONGEST = 200
_DEEPEST = 6
_MOST_OPERATIONS = 60
_MOST_DIGITS = 3000
_MOST_TERMS = 200
_MOST_FUNCTIONS = 6
_MOST_BARS = 4  # Each one may open or close, and the parser tries every way.
_MOST_RELATIVE_ERROR = 1e-3
# The parser evaluates some of these as it reads them, and the others have no bound on their cost.
_OPEN_ENDED = re.compile(
    r"\\(i*int|oint|sum|prod|lim|[gG]amma\s*[({\\]|det|operatorname|gcd|lcm|partial)"
    r"|\^\s*\w+\s*\^|\\sqrt\s*\[(?!\w{1,2}\])"
    r"|\\frac\{d|\|\s*_|\\end\{\w*matrix\}[\s)\]}]*(\\right.)?\s*\^|\d[eE][-+]?\d{4}"
)
_SMALL_BINOMIAL = re.compile(r"\\[dt]?binom\{\w{1,3}\}\{\w{1,2}\}")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_UNIT = re.compile(r"[\s/]+\(?([^\W\d_]{3,}|[ckm]m|[km]g|ft|in|oz|lb|m[il]|hr|yd)\b[^\d\\^+=]*")
_NOT_UNITS = re.compile(
    r"\b(or|pi|not|[mb]illion|trillion|thousand|hundred|[ap]m)\b", re.IGNORECASE
)
_WORDS = re.compile(r"\(?([^\W\d_]+(?:[ '-][^\W\d_]+)*)\)?")
_TIME_OR_DATE = re.compile(r"\d{1,2}:\d\d|\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_MEASURE = re.compile(r"\b(second|minute|hour|day|week|month|year|[ckm]m|[km]g)s?\b")

# It warns, for every rank, that the time-outs are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def _plain(answer: str) -> str:
    text = _TEXT.sub(r" \1", answer).replace("\\ ", " ").replace("\\%", "%")
    return " ".join(text.strip().removesuffix(".").strip("*$€£ ").split())


def as_number(answer: str) -> Fraction | None:
    """Return the value of a plain number, which may have a unit after it."""
    text = _plain(answer).replace("%", "").strip()
    if not (match := NUMBER.match(text)):
        return None
    rest = text[match.end() :]
    if rest and (not _UNIT.fullmatch(rest) or _NOT_UNITS.search(rest)):
        return None
    value = Fraction(match["digits"].replace(",", "")) / int(match["divisor"] or 1)
    return -value if match["minus"] else value


def as_words(answer: str) -> list[str] | None:
    match = _WORDS.fullmatch(_plain(answer))
    return re.findall(r"\w+", match[1].casefold()) if match else None


def _is_quick_to_parse(answer: str) -> bool:
    depth = deepest = 0
    for character in answer:
        depth += (character in "([{") - (character in ")]}")
        deepest = max(deepest, depth)
    rest = _SMALL_BINOMIAL.sub("", answer)
    is_open_ended = _OPEN_ENDED.search(rest) or "binom" in rest or "choose" in rest
    bars = answer.count("|") + answer.count("vert")
    is_small = len(answer) <= _LONGEST and deepest <= _DEEPEST and bars <= _MOST_BARS
    return is_small and not is_open_ended


def _divides(node: Any) -> bool:
    return any(power.exp == -1 and power.free_symbols for power in node.atoms(sympy.Pow))


def _size(node: Any) -> tuple[float, float]:
    """Return bounds on the digits of a value, and on its number of terms once it is expanded."""
    if isinstance(node, sympy.Rational):
        return math.log10(max(abs(node.p), node.q)), 1
    if isinstance(node, sympy.Float):
        return _size(sympy.Rational(str(node)))
    children = list(node) if isinstance(node, sympy.MatrixBase) else node.args
    parts = [_size(child) for child in children]
    if not parts:
        return math.log10(3), 1  # A variable counts as much as e or pi.
    digits, terms = zip(*parts, strict=True)
    if max(digits) > _MOST_DIGITS or max(terms) > _MOST_TERMS:
        return math.inf, math.inf
    if isinstance(node, sympy.Pow):
        power = 10 ** min(digits[1], 9)
        expanded = math.comb(round(power + terms[0]) - 1, round(terms[0]) - 1)
        # Simplifying x^1000 - 1 is as slow as if it had that many terms.
        degree = power if node.base.free_symbols and power > 20 else 1
        return digits[0] * power, max(min(expanded, 10**9), degree * 4 - 3)
    if isinstance(node, sympy.Mul):
        return sum(digits), math.prod(terms)
    if isinstance(node, sympy.Function) and not isinstance(node, sympy.log | sympy.Abs):
        # A factorial or an exponential grows this fast, and sin(50x) expands to as many terms.
        value = 10 ** min(max(digits), 9)
        return value * max(digits), max(terms) * (value if node.free_symbols else 1)
    common = 1.0
    if isinstance(node, sympy.Add):  # Adding fractions multiplies their denominators.
        common = math.prod(n for child, n in zip(children, terms, strict=True) if _divides(child))
    return max(digits) + math.log10(len(parts)), sum(terms) * common


def _is_quick_to_compare(formula: Any) -> bool:
    digits, terms = _size(formula)
    nodes = list(sympy.preorder_traversal(sympy.sympify(formula, strict=True)))
    return (
        digits <= _MOST_DIGITS
        and terms <= _MOST_TERMS
        and sum(bool(node.args) for node in nodes) <= _MOST_OPERATIONS
        and sum(isinstance(node, sympy.Function) for node in nodes) <= _MOST_FUNCTIONS
    )


@lru_cache(maxsize=4096)
def formula_of(answer: str) -> Any:
    """Return the answer as SymPy has it, or None if it has to be compared as text."""
    require("math_verify", "grpo", "the accuracy reward")
    from math_verify import LatexExtractionConfig, parse

    latex = answer.strip().removesuffix(".").strip("* ").replace("$", "").replace("\n", " ")
    if not _is_quick_to_parse(latex):
        return None
    found = parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", "first_match", 0)
    return found[0] if found and _is_quick_to_compare(found[0]) else None


def _are_far_apart(*formulas: Any) -> bool:
    """math-verify rounds to six decimals, which makes all tiny numbers equal."""
    if not all(isinstance(formula, sympy.Expr) and formula.is_number for formula in formulas):
        return False
    try:
        first, second = (formula.evalf() for formula in formulas)
    except (ArithmeticError, TypeError, ValueError):
        return False  # One has no value, as the floor of infinity; math-verify judges those.
    if not (first.is_Float and second.is_Float):
        return False
    return bool(abs(first - second) > _MOST_RELATIVE_ERROR * abs(first))


def _spelling(answer: str) -> str:
    return re.sub(r"\s|\\left|\\right", "", _plain(answer))


@lru_cache(maxsize=4096)
def same(given: str, expected: str) -> bool:
    if _spelling(given) == _spelling(expected):
        return bool(_spelling(expected))
    # math-verify would round numbers, calculate with a time or a date, and multiply letters.
    numbers = as_number(given), as_number(expected)
    if None not in numbers and (numbers[0] == numbers[1] or "%" not in given + expected):
        units = [_MEASURE.findall(_plain(answer))[:1] for answer in (given, expected)]
        return numbers[0] == numbers[1] and (units[0] == units[1] or not all(units))
    if _TIME_OR_DATE.fullmatch(_spelling(expected)):
        return (
            len({re.sub(r"(?<![\d:])0(?=\d)", "", _spelling(own)) for own in (given, expected)})
            == 1
        )
    if (words := as_words(expected)) and (said := as_words(given)):
        return words == said
    formulas = formula_of(expected), formula_of(given)
    if any(formula is None for formula in formulas):
        return False
    if "%" not in given + expected and _are_far_apart(*formulas):
        return False
    from math_verify import verify

    return verify(*formulas, timeout_seconds=0)
