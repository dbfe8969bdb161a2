"""Splits a song into melody and accompaniment, and puts both on a grid of sixteenth notes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.midi.song import (
    DEFAULT_VELOCITY,
    PIANO_KEYS,
    Note,
    Song,
    TempoMap,
    Track,
)
from everyrank.utils.errors import BadFile

STEPS_PER_BEAT = 4
HIGHEST = "highest"
Part = NDArray[np.int32]
"""A row for each note: its first step, its length in steps, its pitch, and 0 if it is tied over
from before, or else 1."""
_BINS_PER_STEP = 24
_LONGEST_ACCENT_BEATS = 2


def as_part(rows: Sequence[Sequence[int]] | NDArray[np.integer]) -> Part:
    """Sort the notes by start and pitch. Of those that share both, keep the longest."""
    part = np.array(rows, np.int32).reshape(-1, 4)
    part = part[np.lexsort((-part[:, 1], part[:, 2], part[:, 0]))]
    return part[np.diff(part[:, [0, 2]], axis=0, prepend=-1).any(axis=1)]


def beats_in(*parts: Part) -> int:
    end = max(int((part[:, 0] + part[:, 1]).max(initial=0)) for part in parts)
    return -(-end // STEPS_PER_BEAT)


def _first_beat(spans: NDArray[np.float64], pickup: float) -> float:
    """Return where the music's beats fall among the file's, from -1 to 0.

    Files that were aligned to a recording, as POP909's were, have the right tempo, but their notes
    are all off the file's grid by one amount. The beat is then where the long notes start.
    """
    bins = _BINS_PER_STEP * STEPS_PER_BEAT
    starts, lengths = spans[:, 0], spans[:, 1] - spans[:, 0]
    places = np.rint(starts * bins).astype(int) % bins
    in_step = np.bincount(places % _BINS_PER_STEP, minlength=1)
    shift = int(in_step.argmax())
    if in_step[shift] <= max(2 * in_step[0], len(spans) / 4):
        return pickup - 1 if pickup else 0.0
    accents = np.bincount(places, lengths.clip(max=_LONGEST_ACCENT_BEATS), minlength=bins)
    step = int(accents[shift::_BINS_PER_STEP].argmax())
    return (step * _BINS_PER_STEP + shift) / bins - 1


def _bounds(part: Part) -> NDArray[np.int64]:
    return part[:, :2].cumsum(axis=1)


def _notes(part: Part, seconds: NDArray[np.float64]) -> list[Note]:
    rows = zip(seconds.tolist(), part[:, 2].tolist(), strict=True)
    return [Note(start, end - start, pitch, DEFAULT_VELOCITY) for (start, end), pitch in rows]


class Grid(NamedTuple):
    tempo: TempoMap
    first_beat: float = 0.0
    """Where step 0 is, in the file's beats."""

    @classmethod
    def fitted(cls, song: Song, notes: list[Note]) -> Self:
        return cls(song.tempo, _first_beat(song.tempo.spans(notes), song.pickup()))

    def steps(self, notes: list[Note]) -> NDArray[np.int32]:
        """Return a row of a `Part` for each note, in the same order."""
        steps = (self.tempo.spans(notes) - self.first_beat) * STEPS_PER_BEAT
        starts, ends = np.floor(steps.round(6) + 0.5).T
        columns = starts, (ends - starts).clip(min=1), [n.pitch for n in notes], [1] * len(notes)
        return np.stack(columns, axis=1).astype(np.int32)

    def part(self, notes: list[Note]) -> Part:
        return as_part(self.steps([note for note in notes if note.pitch in PIANO_KEYS]))

    def notes(self, part: Part, steps_per_beat: int = STEPS_PER_BEAT) -> list[Note]:
        return _notes(part, self.tempo.seconds(self.first_beat + _bounds(part) / steps_per_beat))

    def beat_times(self, beats: int) -> NDArray[np.float64]:
        return self.tempo.seconds(self.first_beat + np.arange(beats + 1))


def in_seconds(part: Part, beat_times: NDArray[np.float64]) -> list[Note]:
    """Return the notes of a sample's part, cut off at the last beat."""
    steps = np.arange(len(beat_times)) * STEPS_PER_BEAT
    return _notes(part, np.interp(_bounds(part), steps, beat_times))


def is_highest(rows: NDArray[np.int32]) -> NDArray[np.bool_]:
    """The skyline: the top note of each onset, unless the melody still holds a higher one."""
    chosen, held_until, held_pitch = np.zeros(len(rows), bool), 0, 0
    order = np.lexsort((-rows[:, 1], -rows[:, 2], rows[:, 0]))
    for start, (top, *_) in itertools.groupby(order, key=lambda place: rows[place, 0]):
        if start >= held_until or rows[top, 2] >= held_pitch:
            chosen[top], held_until, held_pitch = True, start + rows[top, 1], rows[top, 2]
    return chosen


def list_tracks(song: Song) -> str:
    return ", ".join(
        f"{number} ({track.name or 'no name'})" for number, track in enumerate(song.tracks, 1)
    )


def split_melody(song: Song, wanted: int | str | Sequence[str]) -> tuple[Track, list[Note]]:
    """Return the melody as one track, and all other notes."""
    if wanted == HIGHEST:
        notes = song.notes
        is_top = is_highest(Grid.fitted(song, notes).steps(notes))
        melody = Track(HIGHEST, list(itertools.compress(notes, is_top)))
        return melody, list(itertools.compress(notes, ~is_top))
    choices = [wanted] if isinstance(wanted, int | str) else wanted
    keys = {key if isinstance(key, int) else key.strip().casefold() for key in choices}
    melody, others = Track("melody"), []
    for number, track in enumerate(song.tracks, 1):
        if keys & {number, track.name.casefold()}:
            melody.notes += track.notes
            melody.controls += track.controls
        else:
            others += track.notes
    if not melody.notes:
        raise BadFile(
            f"has no melody track {' or '.join(map(repr, choices))}; "
            f"its tracks with notes are {list_tracks(song)}"
        )
    melody.notes.sort()
    return melody, sorted(others)


def fields_of(melody: Part, accompaniment: Part, grid: Grid, beats: int = 0) -> Sample:
    """Return what a sample needs for `model.mode: accompany`."""
    beat_times = grid.beat_times(max(beats, beats_in(melody, accompaniment)))
    return {"melody": melody, "accompaniment": accompaniment, "beat_times": beat_times}
