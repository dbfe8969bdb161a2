"""Tables in Markdown and LaTeX, in which a user's text stays text."""

import re
import unicodedata
from collections.abc import Sequence

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)


def _greek_letter(name: str) -> str:
    case = "SMALL" if name.islower() else "CAPITAL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    # pdflatex stops at a Greek letter in text, and settings are often named after one.
    | {_greek_letter(name): f"$\\{name}$" for name in _GREEK.split()}
)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def tabular(alignment: str, *blocks: Sequence[str], foot: Sequence[str] = ()) -> str:
    """Put the rules of the booktabs package around and between blocks of rows."""
    body = "\\midrule\n".join("".join(f"{row}\n" for row in block) for block in blocks)
    below = "".join(f"{row}\n" for row in foot)
    start, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
    return f"{start}\n\\toprule\n{body}\\bottomrule\n{below}{end}\n"
