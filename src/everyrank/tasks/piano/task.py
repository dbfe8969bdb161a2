"""The batches, loss and evaluation of `piano`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.utils import is_flash_attn_2_available

from everyrank.core.rows import Positions, Rows, Windows
from everyrank.data.sources.midi.song import PIANO_KEYS
from everyrank.tasks.base import Row, SampleSpan
from everyrank.tasks.language import packing
from everyrank.tasks.language.attention import packed_logits
from everyrank.tasks.language.hub_kernels import block_hub_kernels
from everyrank.tasks.piano.attention import IN_BLOCKS, ROW_LENGTHS
from everyrank.tasks.piano.model import build_llama, llama_config
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import PackedTask

_FLASH_CAPABILITY = (8, 0)


def transposed(tokens: np.ndarray, most: int, *lowest_pitches: int) -> np.ndarray:
    """Shift all pitches by one random interval that keeps them on the keyboard.

    Each of `lowest_pitches` is the first of 88 tokens, one for each key.
    """
    keys = tokens[:, None] - lowest_pitches
    is_pitch, top = (keys >= 0) & (keys < len(PIANO_KEYS)), len(PIANO_KEYS) - 1
    down = min(most, keys[is_pitch].min(initial=top))
    up = min(most, top - keys[is_pitch].max(initial=0))
    return tokens + is_pitch.any(axis=1) * int(torch.randint(-down, up + 1, ()))


class PianoTask(PackedTask):
    unit = "tokens"

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        block_hub_kernels()

    def _attention(self) -> str:
        settings = self.settings
        if settings.model.attention != "auto":
            return str(settings.model.attention)
        if (settings.device, settings.precision) == ("cpu", "fp32") and not settings.compile:
            return IN_BLOCKS if settings.model.max_seq_len in ROW_LENGTHS else "sdpa"
        fits = settings.device == "cuda" and settings.precision != "fp32"
        if fits and is_flash_attn_2_available():
            recent = torch.cuda.get_device_capability() >= _FLASH_CAPABILITY
            return "flash_attention_2" if recent else "sdpa"
        return "sdpa"

    @property
    def vocabulary(self) -> list[str]:
        return self.info["vocabulary"]

    def token_text(self, tokens: list[int]) -> str:
        return "".join(f"{self.vocabulary[token].removesuffix('_None')} " for token in tokens)

    def config(self) -> LlamaConfig:
        return llama_config(self.settings.model, self.vocabulary)

    def build_model(self) -> nn.Module:
        return build_llama(self.config(), self.settings.model, self._attention())

    def tensor_parallel_plan(self) -> dict[str, Any]:
        from everyrank.tasks.piano.plan import plan  # Late: importing DTensor takes a second.

        return plan()

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        wanted = self.settings.model
        if not training:
            return Windows(order, lengths, wanted.max_seq_len)
        seed = self.settings.seed if wanted.shuffle_rows else None
        return packing.packed_rows(order, lengths, wanted.max_seq_len, seed)

    def prepare(self, rows: list[Row], training: bool) -> packing.Batch:
        def segment(span: SampleSpan) -> packing.Segment:
            sample, start, stop = span
            # One token more, so that a piece cut between rows loses no target.
            tokens = sample["tokens"][start : stop + 1].astype(np.int64)
            if training and (most := self.settings.model.transpose):
                tokens = transposed(tokens, most, self.vocabulary.index("Pitch_21"))
            return packing.Segment(tokens[: stop - start], tokens[1:])

        segments = [list(map(segment, row)) for row in rows]
        return packing.pack(segments, self.settings.model.max_seq_len)

    def count(self, batch: packing.Batch, rows: int) -> int:
        return batch["count"]

    def targets(self, batch: packing.Batch) -> Tensor:
        return packing.scored_targets(batch)

    def logits(self, model: nn.Module, batch: packing.Batch) -> Tensor:
        return packed_logits(model, batch)

    def loss(self, model: nn.Module, batch: packing.Batch) -> Tensor:
        return packing.summed_loss(self.logits(model, batch), batch["targets"])

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        return packing.with_perplexity(results)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        from everyrank.data.sources.midi.tokens import new_tokenizer

        super().export(weights, folder)
        self.config().save_pretrained(folder)
        new_tokenizer().save(folder / "tokenizer.json")
