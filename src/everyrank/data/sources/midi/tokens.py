"""Notes to tokens and back, with MidiTok's TSD: a time shift, then pitch, velocity and duration.

Time is in seconds rather than beats, so scores and free performances share one vocabulary.
"""

from collections.abc import Sequence
from typing import Any

from miditok import TSD, TokenizerConfig, TokSequence
from symusic import Note as TickNote
from symusic import Score, Tempo, Track

from everyrank.data.sources.midi.song import PIANO_KEYS, Note

TICKS_PER_SECOND = 100
LONGEST_NOTE_S = 60
# Steps a second, for lengths in each range of seconds. Every step is a whole number of ticks.
_RESOLUTION = {(0, 1): TICKS_PER_SECOND, (1, 4): 25, (4, 16): 5, (16, LONGEST_NOTE_S): 1}


def new_tokenizer() -> TSD:
    config = TokenizerConfig(
        pitch_range=(PIANO_KEYS[0], PIANO_KEYS[-1]),
        beat_res=_RESOLUTION,
        num_velocities=32,
        special_tokens=["PAD", "BOS", "EOS"],
        use_pitchdrum_tokens=False,
    )
    return TSD(config)


def describe(tokenizer: TSD) -> dict[str, Any]:
    return {"vocabulary": sorted(tokenizer.vocab, key=tokenizer.vocab.get)}


def to_score(notes: Sequence[Note]) -> Any:
    """Return the notes as one piano track at 60 beats a minute, where a beat is a second."""
    score: Any = Score(TICKS_PER_SECOND)
    track: Any = Track(name="Piano")
    for start, duration, pitch, velocity in notes:
        ticks = min(max(1, round(duration * TICKS_PER_SECOND)), LONGEST_NOTE_S * TICKS_PER_SECOND)
        track.notes.append(TickNote(round(start * TICKS_PER_SECOND), ticks, pitch, velocity))
    score.tracks.append(track)
    score.tempos.append(Tempo(0, 60))
    return score


def encode(tokenizer: TSD, notes: Sequence[Note]) -> list[int]:
    (sequence,) = tokenizer.encode(to_score(notes))
    return [tokenizer["BOS_None"], *sequence.ids, tokenizer["EOS_None"]]


def decode(tokenizer: TSD, ids: Sequence[int]) -> list[Note]:
    score = tokenizer.decode([TokSequence(ids=list(ids))])
    pace = 1 / score.ticks_per_quarter
    return sorted(
        Note(note.time * pace, note.duration * pace, note.pitch, note.velocity)
        for track in score.tracks
        for note in track.notes
    )
