"""The music that a run has written."""

import json

import numpy as np
from matplotlib.figure import Figure

from everyrank.tasks.finished import FinishedRun
from everyrank.utils.figures import new_figure
from everyrank.utils.panels import Clip, Panel

Notes = list[list[float]]
_MELODY_VELOCITY, _ACCOMPANIMENT_VELOCITY = 100, 60


def _piano_roll(**parts: Notes) -> Figure:
    figure = new_figure(6, 2)
    axes = figure.subplots()
    for name, notes in parts.items():
        starts, durations, pitches, _ = np.array(notes).reshape(-1, 4).T
        axes.barh(pitches, durations, 0.9, starts, label=name, edgecolor="white", linewidth=0.3)
    axes.set(xlabel="seconds", ylabel="MIDI pitch")
    if len(parts) > 1:
        figure.legend(loc="outside upper right", ncols=len(parts), frameon=False)
    return figure


def _duet(name: str, melody: Notes, accompaniment: Notes) -> Clip:
    played = [[*note[:3], _MELODY_VELOCITY] for note in melody]
    played += [[*note[:3], _ACCOMPANIMENT_VELOCITY] for note in accompaniment]
    return Clip(name, played, _piano_roll(accompaniment=accompaniment, melody=melody))


def panels(run: FinishedRun) -> list[Panel]:
    if songs := run.evaluation.get("test_examples") or run.evaluation.get("validation_examples"):
        clips = [
            _duet(f"{song['source']}, {kind} accompaniment", song["melody"], song[kind])
            for song in songs
            for kind in ("generated", "real")
        ]
        return [Panel("Held-out melodies", clips=clips)]
    path = run.folder / "samples" / "notes.json"
    if not path.exists():
        return []
    pieces = json.loads(path.read_bytes()).items()
    return [Panel("Music", clips=[Clip(n, notes, _piano_roll(piano=notes)) for n, notes in pieces])]
