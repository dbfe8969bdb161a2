"""A row for each variant and a column for each metric, as mean ± deviation, for a paper."""

import math
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from everyrank.report import markup, metrics
from everyrank.report.comparison import Comparison
from everyrank.report.groups import Group
from everyrank.report.significance import LEVEL, holm
from everyrank.utils.storage import Record

_MOST_DECIMALS = 8
_LETTERS_IN_A_LINE = 80
_NOTE_ON_INTERVALS = (
    "Brackets hold 95% intervals: of the mean over seeds or folds, or for one run by the "
    "bootstrap. Each p compares with the first variant, after Holm's correction."
)
_ARROWS = {1: " ↑", -1: " ↓", 0: ""}
_LATEX_ARROWS = {1: r" $\uparrow$", -1: r" $\downarrow$", 0: ""}


@dataclass(frozen=True)
class Cell:
    mean: str = ""
    std: str = ""
    is_best: bool = False
    interval: str = ""

    @property
    def text(self) -> str:
        if self.std:
            return f"{self.mean} ± {self.std}"
        return f"{self.mean} [{self.interval}]" if self.interval else self.mean or "n/a"

    @property
    def markdown(self) -> str:
        return f"**{self.text}**" if self.is_best else self.text

    @property
    def latex(self) -> str:
        if not self.mean[-1:].isdigit():
            return self.text
        numbers = self.text.replace("±", r"\pm")
        return rf"$\mathbf{{{numbers}}}$" if self.is_best else f"${numbers}$"


@dataclass(frozen=True)
class Row:
    group: Group
    cells: dict[str, Cell]


def heading(metric: str) -> str:
    return metrics.in_words(metric) + _ARROWS[metrics.direction(metric)]


def _latex_heading(metric: str) -> str:
    return markup.latex_text(metrics.in_words(metric)) + _LATEX_ARROWS[metrics.direction(metric)]


def decimals_for(spreads: list[Record]) -> int:
    """Show the largest `std` to two digits, and the smallest `mean` to at least three."""
    means, deviations = ([s[key] for s in spreads if s.get(key)] for key in ("mean", "std"))
    sizes = [abs(mean) for mean in means if math.isfinite(mean)]
    digits = 3 if deviations else 4
    places = [digits - 1 - math.floor(math.log10(min(sizes, default=1)))]
    if deviations:
        places.append(1 - math.floor(math.log10(max(deviations))))
    return min(max(0, *places), _MOST_DECIMALS)


def _fixed(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _clearly_best(groups: list[Group], metric: str) -> Group | None:
    """Return the group that is significantly better than each of the others, if there is one."""
    way = metrics.direction(metric)
    if not way or len(groups) < 2:
        return None
    best = max(groups, key=lambda group: group.score(metric))
    tests = [best.compared_with(other, metric) for other in groups if other is not best]
    if not all("p_uncorrected" in test and way * test["difference"] > 0 for test in tests):
        return None
    return best if max(holm([t["p_uncorrected"] for t in tests], len(tests))) < LEVEL else None


def _column(groups: list[Group], metric: str, marks_best: bool) -> list[Cell]:
    spreads = [group.spread(metric) for group in groups]
    decimals, best = decimals_for(spreads), _clearly_best(groups, metric) if marks_best else None
    return [
        Cell(
            _fixed(own.get("mean"), decimals),
            _fixed(own.get("std"), decimals),
            group is best,
            ", ".join(_fixed(end, decimals) for end in group.interval(metric) or ()),
        )
        for group, own in zip(groups, spreads, strict=True)
    ]


def scoreboard(groups: list[Group], scores: list[str], marks_best: bool = True) -> list[Row]:
    columns = {metric: _column(groups, metric, marks_best) for metric in scores}
    return [
        Row(group, {metric: cells[place] for metric, cells in columns.items()})
        for place, group in enumerate(groups)
    ]


def note_on_bold(rows: list[Row]) -> str:
    """Say where the best value is not in bold."""
    unclear = [
        metrics.in_words(metric)
        for metric in rows[0].cells
        if metrics.direction(metric) and sum(bool(row.cells[metric].mean) for row in rows) > 1
        if not any(row.cells[metric].is_best for row in rows)
    ]
    if not unclear:
        return ""
    return (
        f"No variant is shown to be significantly better than all others in {', '.join(unclear)}."
    )


def count_heading(groups: list[Group]) -> str:
    repeats = {group.repeats for group in groups}
    return repeats.pop() if len(repeats) == 1 and " " not in min(repeats) else "runs"


@dataclass(frozen=True)
class PaperTable:
    """Several experiments stand one below the other, each with its own best."""

    comparisons: list[Comparison]
    with_intervals: bool = False
    """Show each mean's interval for its deviation, and its p-value against the baseline."""

    @property
    def _scores(self) -> list[str]:
        return list(dict.fromkeys(m for c in self.comparisons for m in metrics.headline(c.scores)))

    @property
    def _labels(self) -> list[str]:
        count = count_heading([choice.group for c in self.comparisons for choice in c.choices])
        return ["experiment"] * (len(self.comparisons) > 1) + ["variant", count]

    def _board(self, comparison: Comparison) -> list[Row]:
        return scoreboard([choice.group for choice in comparison.choices], self._scores)

    @property
    def _notes(self) -> list[str]:
        named = len(self.comparisons) > 1
        notes = [
            f"{comparison.experiment}: " * named + note
            for comparison in self.comparisons
            for note in (
                *(c.brief for c in comparison.caveats),
                note_on_bold(self._board(comparison)),
            )
            if note
        ]
        return notes + [_NOTE_ON_INTERVALS] * self.with_intervals

    def _headings(self, heading_of: Callable[[str], str]) -> list[str]:
        more = ["p"] if self.with_intervals else []
        return self._labels + [text for name in self._scores for text in (heading_of(name), *more)]

    def _cells(self, comparison: Comparison, row: Row) -> Iterator[Cell]:
        for metric, cell in row.cells.items():
            yield replace(cell, std="") if self.with_intervals else replace(cell, interval="")
            if self.with_intervals:
                tests = (t for t in comparison.rows_of(metric) if t["variant"] == row.group.variant)
                p_value = next(tests, {}).get("p_value")
                yield Cell(
                    "< 0.001" if p_value is not None and p_value < 0.001 else _fixed(p_value, 3)
                )

    def _rows(self, comparison: Comparison) -> list[tuple[list[str], list[Cell]]]:
        rows = []
        for row in self._board(comparison):
            labels = [comparison.experiment, str(row.group.variant), str(len(row.group.finished))]
            rows.append((labels[-len(self._labels) :], list(self._cells(comparison, row))))
        return rows

    def markdown(self) -> str:
        head, texts = (
            self._headings(lambda m: markup.markdown_text(heading(m))),
            len(self._labels) - 1,
        )
        rule = ["---"] * texts + ["---:"] * (len(head) - texts)
        body = [
            [*map(markup.markdown_text, labels), *(cell.markdown for cell in cells)]
            for comparison in self.comparisons
            for labels, cells in self._rows(comparison)
        ]
        notes = "".join(f"\n{markup.markdown_text(note)}\n" for note in self._notes)
        return "".join(map(markup.markdown_row, (head, rule, *body))) + notes

    def latex(self) -> str:
        head, texts = self._headings(_latex_heading), len(self._labels) - 1
        blocks = [
            [
                markup.latex_row([*map(markup.latex_text, labels), *(c.latex for c in cells)])
                for labels, cells in self._rows(comparison)
            ]
            for comparison in self.comparisons
        ]
        foot = [
            rf"\multicolumn{{{len(head)}}}{{l}}{{\footnotesize {markup.latex_text(line)}}} \\"
            for note in self._notes
            for line in textwrap.wrap(note, _LETTERS_IN_A_LINE)
        ]
        alignment = "l" * texts + "r" * (len(head) - texts)
        return markup.tabular(alignment, [markup.latex_row(head)], *blocks, foot=foot)
