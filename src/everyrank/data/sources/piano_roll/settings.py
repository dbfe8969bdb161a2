"""The keys of `kind: piano_roll`."""

from typing import Literal

from everyrank.data.sources.settings import DatasetKind
from everyrank.utils.settings import Count, Positive


class PianoRoll(DatasetKind):
    """`kind: piano_roll`: files of StreamMUSE or pypianoroll, and arrays of 88 or 128 pitches."""

    implementation = "everyrank.data.sources.piano_roll.reader:PianoRollReader"

    bpm: Positive = 120
    """The tempo of files that do not give one."""
    steps_per_beat: Count = 4
    """Columns to a beat, in a plain array."""
    pitch_axis: Literal[0, 1] | None = None
    """Of a plain array; by default the one of 88 or 128, along which notes are not held."""
    keep_parts_together: bool = True
    """Take `NAME_1.npz` and `NAME_2.npz` for parts of one piece, and put them in the same split."""
