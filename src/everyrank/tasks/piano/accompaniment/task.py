"""The batches and the evaluation of `model.mode: accompany`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import LlamaConfig

from everyrank.core.order import derive_seed
from everyrank.core.rows import Positions, Rows, Span, Windows
from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.midi.parts import STEPS_PER_BEAT, Part, beats_in, in_seconds
from everyrank.tasks.base import Mean, Row, SampleSpan, Task
from everyrank.tasks.language import packing
from everyrank.tasks.piano.accompaniment import metrics, tokens
from everyrank.tasks.piano.accompaniment.embeddings import share_pitch_classes
from everyrank.tasks.piano.accompaniment.player import play_part
from everyrank.tasks.piano.task import PianoTask, transposed
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import RolloutTask
from everyrank.utils.errors import DataError

_EXAMPLES = 3


class _HeldOutRows:
    """Each row is a window of a song, and an empty span of another song, for its melody.

    In the first row of each song that is to be accompanied, an empty span of the song follows.
    """

    def __init__(self, order: Positions, lengths: Positions, width: int, songs: int) -> None:
        self._windows, self._accompanied = Windows(order, lengths, width), order[:songs].tolist()
        others = np.roll(order, len(order) // 2)  # A neighbour may be a part of the same piece.
        self._other = dict(zip(order.tolist(), others.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, row: int) -> list[Span]:
        (window,) = self._windows[row]
        spans = [window, Span(self._other[window.position], 0, 0)]
        if window.start == 0 and window.position in self._accompanied:
            spans.append(Span(window.position, 0, 0))
        return spans


def _beats_of(sample: Sample) -> int:
    return len(sample["beat_times"]) - 1


def _within(part: Part, beats: range) -> Part:
    """Return the notes that start in these beats, counted from the first, and cut at the last."""
    moved = part - np.array([beats.start * STEPS_PER_BEAT, 0, 0, 0], np.int32)
    moved[:, 1] = np.minimum(moved[:, 1], len(beats) * STEPS_PER_BEAT - moved[:, 0])
    return moved[(moved[:, 0] >= 0) & (moved[:, 1] > 0)]


def _repeated(melody: Part, beats: int) -> Part:
    """Fill another song's length with a melody."""
    period = max(1, beats_in(melody))
    copies = [_within(melody, range(-at, beats - at)) for at in range(0, beats, period)]
    return np.concatenate(copies)


def _segment(ids: tokens.Ids, start: int, stop: int, transpose: int = 0) -> packing.Segment:
    ids = ids[start : stop + 1]  # One token more, so that a song cut between rows loses no target.
    if transpose:
        ids = transposed(ids, transpose, tokens.MELODY, tokens.PITCH)
    targets = np.where(tokens.is_scored(ids[1:]), ids[1:], packing.NO_TARGET)
    return packing.Segment(ids[: stop - start], targets)


@contextmanager
def _attention_for_a_cache(model: Any) -> Iterator[None]:
    """The kernels for packed rows take no cache."""
    kernel, model.config._attn_implementation = model.config._attn_implementation, "sdpa"
    try:
        yield
    finally:
        model.config._attn_implementation = kernel


class AccompanimentTask(PianoTask, RolloutTask):
    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        if "steps_per_beat" not in info:
            raise DataError(
                f"{settings.dataset_label}: has no melody for model.mode: accompany. Add  "
                "melody: NAME  to the dataset, with a track's name or number, or  melody: highest"
            )
        # Ranks generate for different numbers of forward passes, which needs unsharded weights.
        self.generates = settings.has_sharded_weights and settings.model.accompany.songs > 0
        self._lengths: dict[tuple[Path, int], int] = {}

    @property
    def vocabulary(self) -> list[str]:
        return tokens.VOCABULARY

    def config(self) -> LlamaConfig:
        config = super().config()
        config.lookahead = self.settings.model.lookahead
        return config

    def build_model(self) -> nn.Module:
        model = super().build_model()
        if self.settings.model.pitch_classes:
            share_pitch_classes(model)
        return model

    def encode(self, sample: Sample) -> tokens.Ids:
        parts = sample["melody"], sample["accompaniment"]
        return tokens.encode(*parts, _beats_of(sample), self.settings.model.lookahead)

    def sample_lengths(self, split: ShardDataset, positions: Positions) -> Positions:
        """The shards' index has the lengths for `mode: continue`."""
        keys = [(split.folder, position) for position in positions.tolist()]
        for key in sorted(set(keys) - self._lengths.keys()):
            self._lengths[key] = len(self.encode(split[key[1]]))
        return np.array([self._lengths[key] for key in keys], np.int64)

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        wanted = self.settings.model
        if training:
            return super().rows(order, lengths, training)
        return _HeldOutRows(order, lengths, wanted.max_seq_len, wanted.accompany.songs)

    def prepare(self, rows: list[Row], training: bool) -> packing.Batch:
        wanted = self.settings.model

        def segment(span: SampleSpan) -> packing.Segment:
            shift = wanted.transpose if training else 0
            return _segment(self.encode(span.sample), span.start, span.stop, shift)

        if training:
            return packing.pack([list(map(segment, row)) for row in rows], wanted.max_seq_len)
        swapped = [[part] for row in rows for part in self._with_melody_of(row[1].sample, row[0])]
        return packing.pack([[segment(row[0])] for row in rows], wanted.max_seq_len) | {
            # Never empty: with sharded weights, all ranks have to make the same forward passes.
            "wrong_melody": packing.pack(
                swapped or [[_segment(np.array([tokens.BOS]), 0, 1)]], wanted.max_seq_len
            ),
            "to_accompany": [span.sample for row in rows for span in row[2:]],
        }

    def _with_melody_of(self, other: Sample, window: SampleSpan) -> list[packing.Segment]:
        """Return the same window of the song with another's melody. The last takes all the rest."""
        sample, start, stop = window
        if other[KEY] == sample[KEY]:
            return []
        ids = self.encode(sample | {"melody": _repeated(other["melody"], _beats_of(sample))})
        end = len(ids) if stop == len(self.encode(sample)) else min(stop, len(ids))
        width = self.settings.model.max_seq_len
        return [_segment(ids, at, at + width) for at in range(start, end, width)]

    def evaluate(self, model: nn.Module, batch: packing.Batch) -> dict[str, Any]:
        wrong = batch["wrong_melody"]
        results: dict[str, Any] = {"loss": self.loss(model, batch)}
        wrong_loss = Mean(self.loss(model, wrong), wrong["count"])
        if wrong["count"]:
            results["wrong_melody_loss"] = wrong_loss
        with _attention_for_a_cache(model):
            songs = [sample for sample in batch["to_accompany"] if len(sample["melody"])]
            return results | {"excerpts": [self._accompanied(model, song) for song in songs]}

    def _accompanied(self, model: nn.Module, sample: Sample) -> metrics.Excerpt:
        wanted, melody = self.settings.model.accompany, sample["melody"]
        first = int(melody[0, 0]) // STEPS_PER_BEAT
        beats = range(first, min(first + (wanted.beats or _beats_of(sample)), _beats_of(sample)))
        seed = derive_seed(self.settings.seed, sample["source"])
        generated = np.concatenate(list(play_part(model, melody, beats, wanted, seed)))
        given, real, generated = (
            _within(p, beats) for p in (melody, sample["accompaniment"], generated)
        )
        times = sample["beat_times"][first : beats.stop + 1]
        return metrics.Excerpt(sample["source"], given, real, generated, times - times[0])

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        results = super().summarise(results)
        if excerpts := results.pop("excerpts"):
            results |= metrics.scores(excerpts)
            results["examples"] = list(map(_example, excerpts[:_EXAMPLES]))
        return results

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        Task.export(self, weights, folder)  # MidiTok's tokenizer is not this model's.
        self.config().save_pretrained(folder)


def _example(excerpt: metrics.Excerpt) -> dict[str, Any]:
    """Return an excerpt as the report plays it."""
    example: dict[str, Any] = {"source": excerpt.source}
    for name in ("melody", "real", "generated"):
        notes = in_seconds(getattr(excerpt, name), excerpt.beat_times)
        example[name] = [[round(value, 3) for value in note] for note in notes]
    return example
