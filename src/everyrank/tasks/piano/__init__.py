"""`piano`: a LLaMA that predicts the next token of a piece."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import is_flash_attn_2_available

from everyrank.shards.rows import Packed, Positions, Rows, Windows
from everyrank.tasks.base import Row, Task
from everyrank.tasks.piano.attention import IN_BLOCKS, ROW_LENGTHS

NO_TARGET = -100
_FLASH_CAPABILITY = (8, 0)


def _after_dropout(probability: float) -> Any:
    # On a block's output rather than inside attention: that keeps the fused kernels, and every
    # tensor-parallel rank draws the mask that one device would.
    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (hook(module, inputs, output[0]), *output[1:])
        return functional.dropout(output, probability, module.training)

    return hook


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
        wanted, vocabulary = self.settings.model, self.info["vocabulary"]
        values: dict[str, Any] = {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": len(vocabulary),
            "hidden_size": wanted.width,
            "num_hidden_layers": wanted.layers,
            "num_attention_heads": wanted.heads,
            "intermediate_size": wanted.feed_forward,
            "max_position_embeddings": wanted.max_seq_len,
            "tie_word_embeddings": wanted.tie_embeddings,
        }
        for name in ("PAD", "BOS", "EOS"):
            values[f"{name.lower()}_token_id"] = vocabulary.index(f"{name}_None")
        return LlamaConfig(**values)

    def build_model(self) -> nn.Module:
        wanted, config = self.settings.model, self.config()
        config._attn_implementation = self._attention()
        model: Any = LlamaForCausalLM(config)
        if wanted.activation_checkpointing:
            model.activation_checkpointing_enable()
        for layer in model.model.layers if wanted.dropout else ():
            for block in (layer.self_attn, layer.mlp):
                block.register_forward_hook(_after_dropout(wanted.dropout))
        return model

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
