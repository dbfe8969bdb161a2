"""The report's figures."""

import base64
import io
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from everyrank.utils.figures import new_figure
from everyrank.utils.storage import write_text

_MOST_POINTS = 400
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LEGEND_LETTERS = 60
_DASHES = ("-", "--", ":", "-.")


def embed(figure: Figure, folder: Path, title: str) -> str:
    """Save a figure as SVG, and return it as an address that a page can hold."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    file = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in title)
    svg = _NOT_IN_XML.sub("\ufffd", text.getvalue())
    write_text(folder / f"{file}.svg", svg)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _add_legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    """The figure grows by the legend's height, so that many long names squeeze no curve."""
    labels = [textwrap.fill(name, _LEGEND_LETTERS) for name in lines]
    columns = 2 if max(map(len, labels), default=0) <= _LEGEND_LETTERS // 2 - 4 else 1
    rows = sum(label.count("\n") + 1 for label in labels) / columns
    figure.set_figheight(figure.get_figheight() + 0.15 * max(0, rows - 2))
    # The space: matplotlib leaves out a label that starts with an underscore.
    labels = [f" {label}" for label in labels]
    figure.legend(
        lines.values(), labels, frameon=False, fontsize=8, loc="outside lower center", ncols=columns
    )


def curves(frame: pd.DataFrame, column: str, named: list[str]) -> Figure:
    """Draw each `group`'s mean over seeds: the named in colour and in a band, the rest in grey."""
    figure = new_figure()
    axes = figure.subplots()
    stride = max(1, -(-frame["step"].nunique() // _MOST_POINTS))
    lines = {}
    for name, group in frame.dropna(subset=column).groupby("group", sort=False):
        by_step = group.groupby("step")[column].agg(["mean", "min", "max"]).astype(float)
        points = by_step.reset_index().groupby(np.arange(len(by_step)) // stride).mean()
        steps, marker = points["step"], "." * (len(points) < 15)
        if name not in named:
            axes.plot(steps, points["mean"], f"{marker}-", color="0.8", linewidth=0.6, zorder=0)
            continue
        number = named.index(name)
        style, colour = marker + _DASHES[number % len(_DASHES)], f"C{number}"
        (lines[name],) = axes.plot(steps, points["mean"], style, color=colour, linewidth=1.2)
        if group["run"].nunique() > 1:
            axes.fill_between(steps, points["min"], points["max"], color=colour, alpha=0.15, lw=0)
    if len(named) > 1:
        _add_legend(figure, lines)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="step" if stride == 1 else f"step (means of {stride})", ylabel=column)
    return figure


def balance(ranks: pd.DataFrame) -> Figure:
    totals = ranks.groupby("rank")[["compute_s", "wait_s"]].sum()
    figure = new_figure()
    axes = figure.subplots()
    axes.bar(totals.index, totals["compute_s"], label="computing")
    axes.bar(totals.index, totals["wait_s"], bottom=totals["compute_s"], label="waiting")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="rank", ylabel="seconds")
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure


def trials(key: str, values: list[Any], scores: list[float], metric: str, winner: int) -> Figure:
    """Draw a score against one searched setting. A cross at the top is a trial without a score."""
    figure = new_figure()
    axes = figure.subplots()
    if not all(type(value) in (int, float) for value in values):
        values = list(map(str, values))
    elif 0 < 30 * min(values) < max(values):
        axes.set_xscale("log")
    axes.plot(values, scores, "o", alpha=0.7)
    axes.plot(values[winner : winner + 1], scores[winner], "*", markersize=14, label="winner")
    if lost := [value for value, score in zip(values, scores, strict=True) if np.isnan(score)]:
        top: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "label": "no score",
        }
        axes.plot(lost, [1] * len(lost), "x", color="0.4", **top)
    if 0 < 30 * np.nanmin(scores) < np.nanmax(scores):
        axes.set_yscale("log")
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # Its own labels are formulas, which our figures leave raw.
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    axes.set(xlabel=key, ylabel=metric)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure
