"""Whether generated accompaniments fit their melodies, and resemble the real ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from everyrank.data.sources.midi.parts import STEPS_PER_BEAT, Part, in_seconds
from everyrank.data.sources.midi.song import Note
from everyrank.tasks.piano.accompaniment.tokens import LONGEST_DURATION

_FRAMES_PER_SECOND = 20
_INTERVALS = (np.arange(12)[:, None] - np.arange(12)) % 12
_IS_CONSONANT = np.isin(_INTERVALS, (0, 3, 4, 7, 8, 9))
_HISTOGRAMS: dict[str, Callable[[Part], NDArray[np.intp]]] = {
    "pitch": lambda part: np.bincount(part[:, 2], minlength=128),
    "onset": lambda part: np.bincount(part[:, 0] % STEPS_PER_BEAT, minlength=STEPS_PER_BEAT),
    "length": lambda part: np.bincount(
        part[:, 1].clip(max=LONGEST_DURATION), minlength=LONGEST_DURATION + 1
    ),
}


class Excerpt(NamedTuple):
    """Some beats of a held-out song, counted from the first of them."""

    source: str
    melody: Part
    real: Part
    generated: Part
    beat_times: NDArray[np.float64]


def consonant_pairs(melody: Sequence[Note], accompaniment: Sequence[Note]) -> tuple[int, int]:
    """Count the pairs of notes that sound together in each 50 ms: the consonant ones, and all."""
    end = max((note.start + note.duration for note in (*melody, *accompaniment)), default=0)
    sounding = np.zeros((2, 12, round(end * _FRAMES_PER_SECOND) + 1), np.int64)
    for roll, notes in zip(sounding, (melody, accompaniment), strict=True):
        for start, duration, pitch, _ in notes:
            first, stop = (round(time * _FRAMES_PER_SECOND) for time in (start, start + duration))
            roll[pitch % 12, first : max(stop, first + 1)] += 1
    pairs = sounding[0] @ sounding[1].T
    return int(pairs[_IS_CONSONANT].sum()), int(pairs.sum())


def is_copy(accompaniment: Part, melody: Part) -> NDArray[np.bool_]:
    """Find the notes that start together with a melody note of their pitch, in any octave."""
    played, given = (part[:, 0] * 12 + part[:, 2] % 12 for part in (accompaniment, melody))
    return np.isin(played, given)


def jensen_shannon(first: NDArray[np.intp], second: NDArray[np.intp]) -> float:
    """Return the divergence of two histograms in bits, from 0 to 1. Silence is 1 from music."""
    if not (first.any() and second.any()):
        return float(first.any() or second.any())
    shares = np.stack([first / first.sum(), second / second.sum()])
    return float(rel_entr(shares, shares.mean(axis=0)).sum() / (2 * np.log(2)))


def _consonance(excerpts: list[Excerpt], parts: list[Part]) -> float:
    counts = [
        consonant_pairs(*(in_seconds(notes, song.beat_times) for notes in (song.melody, part)))
        for song, part in zip(excerpts, parts, strict=True)
    ]
    consonant, pairs = np.sum(counts, axis=0).tolist()
    return consonant / (pairs or 1)


def _fit_to_melody(excerpts: list[Excerpt], parts: list[Part]) -> dict[str, float]:
    originals = [p[~is_copy(p, song.melody)] for song, p in zip(excerpts, parts, strict=True)]
    notes = sum(map(len, parts))
    return {
        "consonance": _consonance(excerpts, parts),
        "consonance_without_copies": _consonance(excerpts, originals),
        "copied_share": (notes - sum(map(len, originals))) / (notes or 1),
        "notes_per_second": notes / sum(float(song.beat_times[-1]) for song in excerpts),
    }


def scores(excerpts: list[Excerpt]) -> dict[str, float]:
    found = _fit_to_melody(excerpts, [song.generated for song in excerpts])
    for name, count in _HISTOGRAMS.items():
        each = [jensen_shannon(count(song.generated), count(song.real)) for song in excerpts]
        found[f"{name}_jsd"] = float(np.mean(each))
    real = _fit_to_melody(excerpts, [song.real for song in excerpts])
    return found | {f"real_{name}": value for name, value in real.items()}
