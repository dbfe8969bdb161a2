"""The music that a run has written."""

import json

import numpy as np
from matplotlib.figure import Figure

from everyrank.tasks.finished import FinishedRun
from everyrank.utils.figures import new_figure
from everyrank.utils.panels import Clip, Panel


def _piano_roll(notes: list[list[float]]) -> Figure:
    figure = new_figure(6, 2)
    axes = figure.subplots()
    starts, durations, pitches, _ = np.array(notes).reshape(-1, 4).T
    axes.barh(pitches, durations, left=starts, height=0.9, edgecolor="white", linewidth=0.3)
    axes.set(xlabel="seconds", ylabel="MIDI pitch")
    return figure


def panels(run: FinishedRun) -> list[Panel]:
    path = run.folder / "samples" / "notes.json"
    if not path.exists():
        return []
    pieces = json.loads(path.read_bytes())
    return [
        Panel("Music", clips=[Clip(n, notes, _piano_roll(notes)) for n, notes in pieces.items()])
    ]
