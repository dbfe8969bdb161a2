"""A row for each variant and a column for each metric, as mean ± deviation, for a paper."""

import math
from dataclasses import dataclass, replace

from everyrank.report import markup, metrics
from everyrank.report.comparison import Comparison
from everyrank.report.groups import Group
from everyrank.report.summary import over_seeds
from everyrank.utils.storage import Record

_MOST_DECIMALS = 8
_ARROWS = {1: " ↑", -1: " ↓", 0: ""}
_LATEX_ARROWS = {1: r" $\uparrow$", -1: r" $\downarrow$", 0: ""}


@dataclass(frozen=True)
class Cell:
    mean: str = ""
    std: str = ""
    is_best: bool = False

    @property
    def text(self) -> str:
        return f"{self.mean} ± {self.std}" if self.std else self.mean or "n/a"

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


def _column(groups: list[Group], metric: str, marks_best: bool) -> list[Cell]:
    values = [list(group.by_seed(metric).values()) for group in groups]
    spreads = [over_seeds(found) if found else {} for found in values]
    decimals = decimals_for(spreads)
    cells = [Cell(_fixed(s.get("mean"), decimals), _fixed(s.get("std"), decimals)) for s in spreads]
    shown = [float(cell.mean) for cell in cells if cell.mean and math.isfinite(float(cell.mean))]
    way = metrics.direction(metric)
    if not (marks_best and way and len(shown) > 1):
        return cells
    best = max(shown) if way > 0 else min(shown)  # As printed, so that equal numbers look alike.
    return [replace(cell, is_best=bool(cell.mean) and float(cell.mean) == best) for cell in cells]


def scoreboard(groups: list[Group], scores: list[str], marks_best: bool = True) -> list[Row]:
    columns = {metric: _column(groups, metric, marks_best) for metric in scores}
    return [
        Row(group, {metric: cells[place] for metric, cells in columns.items()})
        for place, group in enumerate(groups)
    ]


@dataclass(frozen=True)
class PaperTable:
    """Several experiments stand one below the other, each with its own best."""

    comparisons: list[Comparison]

    @property
    def _scores(self) -> list[str]:
        return list(dict.fromkeys(m for c in self.comparisons for m in metrics.headline(c.scores)))

    @property
    def _labels(self) -> list[str]:
        return ["experiment"] * (len(self.comparisons) > 1) + ["variant", "seeds"]

    @property
    def _notes(self) -> list[str]:
        named = len(self.comparisons) > 1
        return [
            f"{comparison.experiment}: " * named + caveat.brief
            for comparison in self.comparisons
            for caveat in comparison.caveats
        ]

    def _rows(self, comparison: Comparison) -> list[tuple[list[str], list[Cell]]]:
        rows = []
        for row in scoreboard([choice.group for choice in comparison.choices], self._scores):
            labels = [comparison.experiment, str(row.group.variant), str(len(row.group.finished))]
            rows.append((labels[-len(self._labels) :], list(row.cells.values())))
        return rows

    def markdown(self) -> str:
        head = [*self._labels, *(markup.markdown_text(heading(m)) for m in self._scores)]
        rule = ["---"] * (len(self._labels) - 1) + ["---:"] * (len(self._scores) + 1)
        body = [
            [*map(markup.markdown_text, labels), *(cell.markdown for cell in cells)]
            for comparison in self.comparisons
            for labels, cells in self._rows(comparison)
        ]
        notes = "".join(f"\n{markup.markdown_text(note)}\n" for note in self._notes)
        return "".join(map(markup.markdown_row, (head, rule, *body))) + notes

    def latex(self) -> str:
        head = self._labels + [
            markup.latex_text(metrics.in_words(metric)) + _LATEX_ARROWS[metrics.direction(metric)]
            for metric in self._scores
        ]
        blocks = [
            [
                markup.latex_row([*map(markup.latex_text, labels), *(c.latex for c in cells)])
                for labels, cells in self._rows(comparison)
            ]
            for comparison in self.comparisons
        ]
        foot = [
            rf"\multicolumn{{{len(head)}}}{{l}}{{\footnotesize {markup.latex_text(note)}}} \\"
            for note in self._notes
        ]
        alignment = "l" * (len(self._labels) - 1) + "r" * (len(self._scores) + 1)
        return markup.tabular(alignment, [markup.latex_row(head)], *blocks, foot=foot)
