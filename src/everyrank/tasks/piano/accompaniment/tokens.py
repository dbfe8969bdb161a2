"""Melody and accompaniment as one sequence of tokens, a beat at a time.

    Onset_0_2 Melody_72  Onset_2_4 Melody_74  Play  Position_0 Pitch_48 Duration_8 Pitch_55 ... Beat

A melody note is cut at the end of its beat, and goes on as `Held` in the next. So no token tells
when a note will end, which a live player cannot know either. MidiTok's tokenizers all write a
note's whole length at its start, and have no tokens for a second part that is given, not played.
"""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from everyrank.data.sources.midi.parts import STEPS_PER_BEAT, Part, as_part
from everyrank.data.sources.midi.song import PIANO_KEYS

Ids = NDArray[np.int64]
LONGEST_DURATION = 32
"""In steps. Each `Longer` before a note's `Duration` adds as many."""
_SPANS = list(itertools.combinations(range(STEPS_PER_BEAT + 1), 2))
VOCABULARY = [
    "PAD_None",
    "BOS_None",
    *(f"{kind}_{start}_{stop}" for kind in ("Held", "Onset") for start, stop in _SPANS),
    *(f"Melody_{pitch}" for pitch in PIANO_KEYS),
    "Play_None",
    "Wait_None",  # In place of `Beat`, while the melody is getting its lookahead.
    "Beat_None",  # The model predicts this token and those below.
    *(f"Position_{step}" for step in range(STEPS_PER_BEAT)),
    *(f"Pitch_{pitch}" for pitch in PIANO_KEYS),
    "Tied_None",
    "Longer_None",
    *(f"Duration_{steps}" for steps in range(1, LONGEST_DURATION + 1)),
]
BOS, PLAY, WAIT, BEAT, TIED, LONGER = (
    VOCABULARY.index(f"{name}_None") for name in ("BOS", "Play", "Wait", "Beat", "Tied", "Longer")
)
MELODY, PITCH = (VOCABULARY.index(f"{name}_{PIANO_KEYS[0]}") for name in ("Melody", "Pitch"))
POSITION, DURATION = VOCABULARY.index("Position_0"), VOCABULARY.index("Duration_1")
_SPAN_IDS = np.zeros((2, STEPS_PER_BEAT, STEPS_PER_BEAT + 1), np.int64)
_SPAN_IDS[:, *np.transpose(_SPANS)] = np.arange(BOS + 1, MELODY).reshape(2, -1)


def is_scored(ids: Ids) -> NDArray[np.bool_]:
    return ids >= BEAT


def cut_at_beats(part: Part) -> Part:
    """Return the notes in pieces, of which none crosses a beat."""
    first, last = part[:, 0] // STEPS_PER_BEAT, (part[:, 0] + part[:, 1] - 1) // STEPS_PER_BEAT
    counts = last - first + 1
    start, length, pitch, struck = part.repeat(counts, axis=0).T
    later = np.arange(len(start)) - (counts.cumsum() - counts).repeat(counts)
    beat_start = (start // STEPS_PER_BEAT + later) * STEPS_PER_BEAT
    begin = np.maximum(start, beat_start)
    end = np.minimum(start + length, beat_start + STEPS_PER_BEAT)
    pieces = np.stack([begin, end - begin, pitch, struck * (later == 0)], axis=1)
    return pieces[np.lexsort(pieces.T[[1, 3, 2, 0]])].astype(np.int32)


def encode_melody(part: Part) -> tuple[Ids, Ids]:
    """Return the tokens, and the beat of each."""
    start, length, pitch, struck = cut_at_beats(part).astype(np.int64).T
    beat, step = np.divmod(start, STEPS_PER_BEAT)
    columns = _SPAN_IDS[struck, step, step + length], MELODY + pitch - PIANO_KEYS[0]
    return np.stack(columns, axis=1).ravel(), beat.repeat(2)


def _encode_accompaniment(part: Part) -> tuple[Ids, Ids]:
    start, length, pitch, struck = part.astype(np.int64).T
    beat, step = np.divmod(start, STEPS_PER_BEAT)
    longer, rest = np.divmod(length - 1, LONGEST_DURATION)
    columns = POSITION + step, PITCH + pitch - PIANO_KEYS[0], TIED, LONGER, DURATION + rest
    times = np.diff(start, prepend=-1) > 0, 1, 1 - struck, longer, 1
    ids, counts = (np.stack(np.broadcast_arrays(*c), axis=1) for c in (columns, times))
    return ids.ravel().repeat(counts.ravel()), beat.repeat(counts.sum(axis=1))


def encode(melody: Part, accompaniment: Part, beats: int, lookahead: int) -> Ids:
    """The accompaniment of beat `b` follows the melody of beat `b + lookahead - 1`."""
    (heard, heard_at), (played, played_at) = (
        encode_melody(melody),
        _encode_accompaniment(accompaniment),
    )
    turns = np.arange(min(0, 1 - lookahead), beats + (lookahead == 0))
    ids = [np.array([BOS]), heard, np.full(len(turns), PLAY), played]
    ids.append(np.where((turns >= 0) & (turns < beats), BEAT, WAIT))
    turn_of = np.concatenate([turns[:1], heard_at + 1 - lookahead, turns, played_at, turns])
    return np.concatenate(ids)[np.argsort(turn_of, kind="stable")]


def decode_accompaniment(ids: Iterable[int]) -> Part:
    """Return the accompaniment in a sequence that starts with a whole beat, as beat 0."""
    notes, beat, step, pitch, struck, length = [], 0, 0, 0, 1, 0
    for token in ids:
        if token >= DURATION:
            notes.append(
                (beat * STEPS_PER_BEAT + step, length + token - DURATION + 1, pitch, struck)
            )
        elif token == LONGER:
            length += LONGEST_DURATION
        elif token == TIED:
            struck = 0
        elif token >= PITCH:
            pitch, struck, length = PIANO_KEYS[token - PITCH], 1, 0
        elif token >= POSITION:
            step = token - POSITION
        elif token == BEAT:
            beat += 1
    return as_part(notes)
