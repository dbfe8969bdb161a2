"""Classes, categories and groups that look like numbers: `007` is not `7`, but `1.0` is `1`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from everyrank.data.sources.causes import abridged
from everyrank.data.sources.labels import class_place
from everyrank.data.sources.table.numbers import number

# A leading zero, an exponent, or more digits than a float holds.
_CODE = re.compile(r"^[-+]?0\d|[eE]|(\d\D?){16}")
_SHOWN = 5
Renamed = dict[str, str]


@dataclass(frozen=True)
class Spelling:
    decimal: str

    def as_number(self, name: str) -> str:
        """Return the one spelling of the number that a name is, or else the name."""
        value = number(name, self.decimal)
        return name if value is None else f"{value:.15g}"

    def is_code(self, name: str) -> bool:
        """Whether a name is spelt as a mere number would not be, as `007` and `250.10` are."""
        if number(name, self.decimal) is None:
            return False
        fraction = name.partition(self.decimal)[2]
        return bool(_CODE.search(name) or (fraction.endswith("0") and fraction.strip("0")))

    def plain(self, name: str) -> str:
        return name if self.is_code(name) else self.as_number(name)

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (class_place(self.as_number(name)), name))

    def join(self, names: Collection[str], are_strings: bool) -> tuple[Renamed, str | None]:
        """Join the spellings of one number, unless the column holds codes. Also word a warning."""
        by_number = defaultdict(list)
        for name in sorted(names, key=lambda name: (len(name), name)):
            by_number[self.as_number(name)].append(name)
        twins = [same for same in by_number.values() if same[1:]]
        if not twins:
            return {}, None
        listed = abridged((" and ".join(map(repr, same)) for same in twins), _SHOWN)
        if are_strings or any(map(self.is_code, names)):
            return (
                {},
                f"{listed} are kept apart as codes. If they mean one value, spell it one way.",
            )
        renamed = {name: first for first, *others in twins for name in others}
        return renamed, f"{listed} are one number, and were joined."

    def as_known(
        self, names: Iterable[str], known: Collection[str], joins_codes: bool
    ) -> tuple[Renamed, str | None]:
        """Give a new file's names the spelling that a finished run has for the same number."""
        if not joins_codes and any(map(self.is_code, known)):
            return {}, None
        same = self.as_number if joins_codes else self.plain
        by_number = {name if joins_codes else same(name): name for name in known}
        others = sorted(name for name in names if name not in known and same(name) in by_number)
        renamed = {name: by_number[same(name)] for name in others}
        listed = abridged((f"{old!r} as {new!r}" for old, new in renamed.items()), _SHOWN)
        return renamed, f"the run knows {listed}." if renamed else None
