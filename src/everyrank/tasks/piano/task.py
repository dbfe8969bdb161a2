"""The batches, loss and evaluation of `piano`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig
from transformers.utils import is_flash_attn_2_available

from everyrank.shards.rows import Packed, Positions, Rows, Windows
from everyrank.tasks.base import Row, Task
from everyrank.tasks.piano.attention import IN_BLOCKS, ROW_LENGTHS
from everyrank.tasks.piano.model import build_llama, llama_config

NO_TARGET = -100
_FLASH_CAPABILITY = (8, 0)


class PianoTask(Task):
    unit = "tokens"

    def _attention(self) -> str:
        settings = self.settings
        if settings.model.attention != "auto":
            return str(settings.model.attention)
        if (settings.device, settings.precision) == ("cpu", "fp32"):
            return IN_BLOCKS if settings.model.max_seq_len in ROW_LENGTHS else "sdpa"
        fits = settings.device == "cuda" and settings.precision != "fp32"
        if fits and is_flash_attn_2_available():
            recent = torch.cuda.get_device_capability() >= _FLASH_CAPABILITY
            return "flash_attention_2" if recent else "sdpa"
        return "sdpa"

    def config(self) -> LlamaConfig:
        return llama_config(self.settings.model, self.info["vocabulary"])

    def build_model(self) -> nn.Module:
        return build_llama(self.config(), self.settings.model, self._attention())

    def tensor_parallel_plan(self) -> dict[str, Any]:
        from everyrank.tasks.piano.plan import plan  # Late: importing DTensor takes a second.

        return plan()

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        return (Packed if training else Windows)(order, lengths, self.settings.model.max_seq_len)

    def _transposed(self, tokens: np.ndarray) -> np.ndarray:
        """Shift the pitches by a random interval that keeps them all on the keyboard."""
        vocabulary, most = self.info["vocabulary"], self.settings.model.transpose
        lowest, highest = vocabulary.index("Pitch_21"), vocabulary.index("Pitch_108")
        is_pitch = (tokens >= lowest) & (tokens <= highest)
        down = min(most, tokens[is_pitch].min(initial=highest) - lowest)
        up = min(most, highest - tokens[is_pitch].max(initial=lowest))
        return tokens + is_pitch * int(torch.randint(-down, up + 1, ()))

    def prepare(self, rows: list[Row], training: bool) -> dict[str, Tensor]:
        """Positions restart with each excerpt, which is how transformers keeps them apart."""
        shape = (len(rows), self.settings.model.max_seq_len)
        inputs, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        targets = np.full(shape, NO_TARGET)
        for number, row in enumerate(rows):
            at = 0
            for sample, start, stop in row:
                # One token more, so that a piece cut between rows loses no target.
                tokens = sample["tokens"][start : stop + 1].astype(np.int64)
                if training and self.settings.model.transpose:
                    tokens = self._transposed(tokens)
                length = stop - start
                inputs[number, at : at + length] = tokens[:length]
                targets[number, at : at + len(tokens) - 1] = tokens[1:]
                positions[number, at:] = np.arange(shape[1] - at)
                at += length
        named = {"inputs": inputs, "positions": positions, "targets": targets}
        return {name: torch.from_numpy(values) for name, values in named.items()}

    def count(self, batch: dict[str, Tensor], rows: int) -> int:
        return int((batch["targets"] != NO_TARGET).sum())

    def logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        inputs, positions = batch["inputs"], batch["positions"]
        if self._attention() == "flash_attention_2":
            # transformers finds the boundaries for this kernel only in a batch of one row.
            inputs, positions = inputs.view(1, -1), positions.view(1, -1)
        logits = model(input_ids=inputs, position_ids=positions, use_cache=False).logits
        return logits.view(*batch["inputs"].shape, -1)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        logits, targets = self.logits(model, batch).flatten(0, 1), batch["targets"].flatten()
        return functional.cross_entropy(
            logits.float(), targets, ignore_index=NO_TARGET, reduction="sum"
        )

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        return results | {"perplexity": math.exp(min(results["loss"], 700))}

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        from everyrank.sources.midi.tokens import new_tokenizer

        super().export(weights, folder)
        self.config().save_pretrained(folder)
        new_tokenizer().save(folder / "tokenizer.json")
