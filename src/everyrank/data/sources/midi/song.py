"""What a MIDI file or a score holds: tracks of notes in seconds, and where the beats fall."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from everyrank.utils.errors import BadFile

PIANO_KEYS = range(21, 109)
DEFAULT_VELOCITY = 80
MOST_NOTES, MOST_HOURS = 200_000, 24
TIME_SIGNATURE = 0x58


def check_length(notes: int, seconds: float) -> None:
    if seconds > MOST_HOURS * 3600:
        raise BadFile(f"lasts more than {MOST_HOURS} hours, so its timing is probably damaged")
    if notes > MOST_NOTES:
        raise BadFile(f"has more than {MOST_NOTES:,} notes; cut it into several files")


class Note(NamedTuple):
    start: float
    duration: float
    pitch: int
    velocity: int


class Message(NamedTuple):
    """A MIDI event that is no note, such as a tempo or a pedal."""

    beat: float
    data: bytes


def meta_event(kind: int, data: bytes) -> bytes:
    return bytes([0xFF, kind, len(data), *data])


@dataclass
class Track:
    name: str
    notes: list[Note] = field(default_factory=list)
    controls: list[Message] = field(default_factory=list)
    """Its programs, controllers and pitch bends, all on channel 0."""


class TempoMap:
    """Converts between seconds and beats, which are quarter notes."""

    def __init__(self, changes: list[tuple[float, float]]) -> None:
        """Each change is a beat and the seconds that a beat takes from there. The first is at 0."""
        self.changes = sorted(dict(changes).items())
        self._beats, self._paces = np.array(self.changes, float).T
        self._seconds = np.append(0, np.cumsum(np.diff(self._beats) * self._paces[:-1]))

    def seconds(self, beats: ArrayLike) -> NDArray[np.float64]:
        at = (np.searchsorted(self._beats, beats, side="right") - 1).clip(min=0)
        return self._seconds[at] + (beats - self._beats[at]) * self._paces[at]

    def beats(self, seconds: ArrayLike) -> NDArray[np.float64]:
        at = (np.searchsorted(self._seconds, seconds, side="right") - 1).clip(min=0)
        return self._beats[at] + (seconds - self._seconds[at]) / self._paces[at]

    def spans(self, notes: list[Note]) -> NDArray[np.float64]:
        """Return the beats at which the notes start and end, as two columns."""
        times = [(note.start, note.start + note.duration) for note in notes]
        return self.beats(np.reshape(times, (-1, 2)))


@dataclass
class Song:
    tracks: list[Track]
    """Those that have notes, drums aside."""
    tempo: TempoMap
    signatures: list[Message] = field(default_factory=list)
    """Time and key signatures."""
    ticks_per_beat: int = 480

    @property
    def notes(self) -> list[Note]:
        return sorted(note for track in self.tracks for note in track.notes)

    def pickup(self) -> float:
        """Return by how much of a beat the main metre's bars are off the file's beats."""
        starts = [0.0, *(m.beat for m in self.signatures if m.data[1] == TIME_SIGNATURE)]
        end = self.tempo.spans(self.notes).max(initial=0)
        return starts[int(np.diff(np.minimum([*starts, end], end)).argmax())] % 1
