"""The names of columns, in which case, spacing and underscores count only where they must."""

import unicodedata
from collections import Counter

_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})


def tidy(cell: str) -> str:
    if cell.isascii():
        return cell.strip(" \t")
    return cell.translate(_TYPOGRAPHY).strip(" \t\ufeff\u200b")


def folded(name: str) -> str:
    return " ".join(tidy(name).replace("_", " ").split()).casefold()


def header_of(cells: list[str]) -> list[str]:
    """Fold each name, unless another column would then have the same one, as `T` and `t` do."""
    counts = Counter(map(folded, cells))
    return [folded(cell) if counts[folded(cell)] == 1 else tidy(cell) for cell in cells]


def find(name: str, header: list[str]) -> str | None:
    """Return the column that a setting names."""
    by_form = {unicodedata.normalize("NFC", column): column for column in header if column}
    forms = (unicodedata.normalize("NFC", form) for form in (tidy(name), folded(name)))
    return next(filter(None, map(by_form.get, forms)), None)
