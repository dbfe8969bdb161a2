"""Plays along with a melody that arrives a beat at a time."""

import itertools
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, TopPLogitsWarper
from transformers.utils import logging

from everyrank.core.order import derive_seed
from everyrank.data.sources.midi.parts import STEPS_PER_BEAT, Part, as_part
from everyrank.data.sources.midi.song import PIANO_KEYS
from everyrank.tasks.language.cache import run_with_cache
from everyrank.tasks.piano.accompaniment import tokens
from everyrank.tasks.piano.settings import Sampling
from everyrank.utils.errors import DataError
from everyrank.utils.settings import expand_path

_DEFAULT = Sampling()
_MOST_LONGER_TOKENS = 3
_PITCHES = range(tokens.PITCH, tokens.PITCH + len(PIANO_KEYS))


class BeatNote(NamedTuple):
    """A note that starts within one beat. A step is a quarter of a beat."""

    step: int
    length: int
    """In steps. The note may last into later beats."""
    pitch: int
    is_onset: bool = True
    """False for a melody note that is still held from the beat before."""


Beat = Iterable[Sequence[int]]
"""`BeatNote`s, or plain tuples of their fields."""


class _Decoder:
    """Draws tokens, and keeps the model's cache of keys and values between them."""

    def __init__(self, model: Any, sampling: Sampling, seed: int) -> None:
        self._model, self._window = model, model.config.max_position_embeddings
        self._temperature, self._nucleus = sampling.temperature, TopPLogitsWarper(sampling.top_p)
        self._generator = torch.Generator().manual_seed(derive_seed(seed, "accompany"))
        self._guidance = sampling.guidance
        self._cache, self._seen, self._unseen = DynamicCache(), list[int](), [tokens.BOS]
        self._recent = deque(self._unseen, maxlen=max(1, self._window // 2))

    def feed(self, *ids: int) -> None:
        self._unseen += ids
        self._recent += ids

    @torch.no_grad()
    def _logits(self) -> Tensor:
        """For guidance, a second row has those that the model gives without the melody."""
        # Past the length that it was trained on, start again from the last half.
        if len(self._seen) + len(self._unseen) > self._window:
            self._cache, self._seen, self._unseen = DynamicCache(), [], list(self._recent)
        self._seen += self._unseen
        ids, new = torch.tensor([self._seen], device=self._model.device), len(self._unseen)
        given, self._unseen = {"input_ids": ids[:, -new:]}, []
        if self._guidance:
            mask = torch.cat([torch.ones_like(ids), (ids <= tokens.BOS) | (ids >= tokens.PLAY)])
            given = {"input_ids": ids[:, -new:].expand(2, -1), "attention_mask": mask}
            given["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -new:]
        return run_with_cache(self._model, self._cache, **given).logits[:, -1].float().cpu()

    def _choose(self, logits: Tensor, choices: list[int]) -> int:
        odds = logits[choices].softmax(-1)
        return choices[int(torch.multinomial(odds, 1, generator=self._generator))]

    def draw(self, *allowed: Iterable[int]) -> int:
        """Only a pitch is drawn with the settings. A sharpened rhythm grows denser by the bar."""
        logits, choices = self._logits(), list(itertools.chain(*allowed))
        token = self._choose(logits[0], choices)
        if token in _PITCHES:
            pitches = [choice for choice in choices if choice in _PITCHES]
            guided = logits[0] + self._guidance * (logits[0] - logits[-1])
            guided[pitches] = self._nucleus(None, guided[None, pitches] / self._temperature)[0]
            token = self._choose(guided, pitches)
        self.feed(token)
        return token


def _draw_beat(decoder: _Decoder) -> list[BeatNote]:
    """Only the order of the tokens is enforced: by position, then by pitch, each with a length."""
    durations = range(tokens.DURATION, len(tokens.VOCABULARY))
    ids: list[int] = []
    position, higher = tokens.POSITION - 1, range(0)
    while True:
        token = decoder.draw([tokens.BEAT], range(position + 1, tokens.PITCH), higher)
        if token == tokens.BEAT:
            return [BeatNote(*note[:3]) for note in tokens.decode_accompaniment(ids).tolist()]
        if token not in _PITCHES:
            position, token = token, decoder.draw(_PITCHES)
        ids += [position, token]
        higher = range(token + 1, _PITCHES.stop)
        for may_be_longer in reversed(range(_MOST_LONGER_TOKENS + 1)):
            ids.append(decoder.draw(durations, [tokens.LONGER] if may_be_longer else []))
            if ids[-1] in durations:
                break


def _checked(beat: Beat) -> list[BeatNote]:
    notes = [BeatNote(*note) for note in beat]  # type: ignore[arg-type]
    for note in notes:
        is_whole = note.length >= 1 and note.length == int(note.length)
        if not (is_whole and note.step in range(STEPS_PER_BEAT) and note.pitch in PIANO_KEYS):
            raise DataError(
                f"the melody has {note}. Give whole numbers: a step from 0 to 3, a length of 1 or "
                "more, and a pitch from 21 to 108."
            )
    return notes


def _heard(melody: Iterable[Beat]) -> Iterator[list[int]]:
    """Yield the tokens of each beat, which include the notes that last into it."""
    held: list[BeatNote] = []
    for beat in melody:
        notes = [*held, *_checked(beat)]
        ids, beats = tokens.encode_melody(np.array(notes, np.int32).reshape(-1, 4))
        yield ids[beats == 0].tolist()
        rests = ((note.step + note.length - STEPS_PER_BEAT, note.pitch) for note in notes)
        held = [BeatNote(0, rest, pitch, is_onset=False) for rest, pitch in rests if rest > 0]


def play(
    model: Any, melody: Iterable[Beat], sampling: Sampling, seed: int
) -> Iterator[list[BeatNote]]:
    """Yield each beat's accompaniment, with the same tokens before it as in training."""
    lookahead, decoder = model.config.lookahead, _Decoder(model, sampling, seed)
    silence: list[list[int]] = [[]]
    turns = itertools.chain(silence * (1 - lookahead), _heard(melody), silence * (lookahead - 1))
    for number, ids in enumerate(turns, start=1):
        decoder.feed(*ids, tokens.PLAY)
        if number < lookahead:
            decoder.feed(tokens.WAIT)
        else:
            yield _draw_beat(decoder)


def play_part(
    model: Any, melody: Part, beats: range, sampling: Sampling, seed: int
) -> Iterator[Part]:
    """Yield the accompaniment of each of these beats of a whole melody, in the melody's steps."""
    pieces = tokens.cut_at_beats(melody)
    heard = range(beats.start, beats.stop + model.config.lookahead)
    stretches = (
        (pieces[pieces[:, 0] // STEPS_PER_BEAT == beat] - (beat * STEPS_PER_BEAT, 0, 0, 0)).tolist()
        for beat in heard
    )
    for beat, notes in zip(beats, play(model, stretches, sampling, seed), strict=False):
        yield as_part([note._replace(step=beat * STEPS_PER_BEAT + note.step) for note in notes])


def load_accompanist(folder: Path) -> Any:
    config = folder / "config.json"
    if not config.is_file() or "lookahead" not in json.loads(config.read_bytes()):
        raise DataError(
            f"{folder}: is not a finished run of piano with model.mode: accompany. Name a folder "
            "such as results/accompany/runs/duet/seed-1."
        )
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def accompany(
    run_dir: str | Path,
    melody: Iterable[Beat],
    *,
    seed: int = 0,
    temperature: float = _DEFAULT.temperature,
    top_p: float = _DEFAULT.top_p,
    guidance: float = _DEFAULT.guidance,
) -> Iterator[list[BeatNote]]:
    """Load a run's model, and return a generator of its accompaniment, a list of notes a beat.

    `melody` has a list of `(step, length, pitch)` for each beat. It is read no further ahead than
    the model's `lookahead`, so it may wait for a live player.
    """
    sampling = Sampling(temperature=temperature, top_p=top_p, guidance=guidance)
    return play(load_accompanist(expand_path(run_dir)), melody, sampling, seed)
