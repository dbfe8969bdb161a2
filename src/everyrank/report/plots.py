"""The report's figures."""

import base64
import io
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from everyrank.storage import write_text

matplotlib.rcParams.update(
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "font.size": 9,
        "svg.hashsalt": "everyrank",
        "text.parse_math": False,  # A name with dollar signs is still a name.
    }
)
_MOST_POINTS = 400
_MOST_FACES = 20_000
_MOST_LABELLED_CLASSES = 20
_DASHES = ("-", "--", ":", "-.")


def _figure(width: float = 4.4, height: float = 2.8) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def embed(figure: Figure, path: Path) -> str:
    """Save a figure as SVG, and return it as an address that a page can hold."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    write_text(path, text.getvalue())
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue().encode()).decode()


def curves(frame: pd.DataFrame, column: str, named: list[str]) -> Figure:
    """Draw each `group`'s mean over seeds: the named in colour and in a band, the rest in grey."""
    figure = _figure()
    axes = figure.subplots()
    stride = max(1, -(-frame["step"].nunique() // _MOST_POINTS))
    for name, group in frame.groupby("group", sort=False):
        by_step = group.groupby("step")[column].agg(["mean", "min", "max"]).astype(float)
        points = by_step.reset_index().groupby(np.arange(len(by_step)) // stride).mean()
        steps, marker = points["step"], "." * (len(points) < 15)
        if name not in named:
            axes.plot(steps, points["mean"], f"{marker}-", color="0.8", linewidth=0.6, zorder=0)
            continue
        number = named.index(name)
        style, colour = marker + _DASHES[number % len(_DASHES)], f"C{number}"
        axes.plot(steps, points["mean"], style, color=colour, label=name, linewidth=1.2)
        if group["run"].nunique() > 1:
            axes.fill_between(steps, points["min"], points["max"], color=colour, alpha=0.15, lw=0)
    if len(named) > 1:
        figure.legend(frameon=False, fontsize=7, loc="outside lower center", ncols=2)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="step" if stride == 1 else f"step (means of {stride})", ylabel=column)
    return figure


def balance(ranks: pd.DataFrame) -> Figure:
    totals = ranks.groupby("rank")[["compute_s", "wait_s"]].sum()
    figure = _figure()
    axes = figure.subplots()
    axes.bar(totals.index, totals["compute_s"], label="computing")
    axes.bar(totals.index, totals["wait_s"], bottom=totals["compute_s"], label="waiting")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="rank", ylabel="seconds")
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return figure


def confusion(matrix: list[list[int]], classes: list[str]) -> Figure:
    counts, figure = np.array(matrix), _figure(4.4, 3.6)
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues")
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_LABELLED_CLASSES:
        names = [name[:14] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(range(len(names)), names)
        for true, guess in zip(*np.nonzero(counts), strict=True):
            colour = "white" if counts[true, guess] > counts.max() / 2 else "black"
            axes.text(
                guess, true, counts[true, guess], ha="center", va="center", color=colour, size=6
            )
    return figure


def piano_roll(notes: list[list[float]]) -> Figure:
    figure = _figure(6, 2)
    axes = figure.subplots()
    starts, durations, pitches, _ = np.array(notes).reshape(-1, 4).T
    axes.barh(pitches, durations, left=starts, height=0.9, edgecolor="white", linewidth=0.3)
    axes.set(xlabel="seconds", ylabel="MIDI pitch")
    return figure


def mesh(vertices: np.ndarray, faces: np.ndarray) -> Figure:
    """Draw the first frame from above and aside, with y up, and the nearest faces last."""
    points = vertices[0] if vertices.ndim == 3 else vertices
    view = np.array([[0.87, 0, -0.5], [-0.25, 0.87, -0.43], [0.43, 0.5, 0.75]])
    triangles = (points @ view.T)[faces[:: -(-len(faces) // _MOST_FACES)]]
    triangles = triangles[np.argsort(triangles[..., 2].mean(axis=1))]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    facing = np.abs(normals[:, 2]) / (np.linalg.norm(normals, axis=1) + 1e-30)
    figure = _figure(1.6, 1.6)
    axes = figure.subplots()
    colours = matplotlib.colormaps["Blues"](0.9 - 0.55 * facing)
    axes.add_collection(
        PolyCollection(list(triangles[..., :2]), color=colours, linewidth=0.2, rasterized=True)
    )
    axes.autoscale_view()
    axes.set_aspect("equal", "datalim")
    axes.set_axis_off()
    return figure
