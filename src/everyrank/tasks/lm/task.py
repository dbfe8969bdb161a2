"""The model, batches, loss and evaluation of `lm`."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from everyrank.core.rows import Positions, Rows, WholeSamples, Windows
from everyrank.data.shards.codec import Sample
from everyrank.data.shards.manifest import DATASET
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.tokens.files import TOKENS, is_complete
from everyrank.data.tokens.reader import TokenDataset
from everyrank.data.tokens.writer import TokenWriter
from everyrank.tasks.base import Loss, Mean, Row, SampleSpan
from everyrank.tasks.conflicts import slice_count
from everyrank.tasks.language import accuracy, attention, device_sampling, packing, sampling
from everyrank.tasks.language.chats import name_of
from everyrank.tasks.language.models import checkpoint_activations, router_loss_weight
from everyrank.tasks.language.task import LanguageTask, left_padded, load
from everyrank.tasks.lm import scratch
from everyrank.tasks.lm.bins import Bins
from everyrank.tasks.lm.encoding import Encoded, Encoder
from everyrank.tasks.lm.review import (
    review_special_strings,
    review_whole_samples,
    skips_bad_samples,
    too_long,
)
from everyrank.tasks.lm.settings import BYTES, USUAL_LENGTH
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import PackedTask
from everyrank.utils.errors import BadFile, StudyError, describe, require
from everyrank.utils.findings.training import SAMPLES_NOT_WHOLE
from everyrank.utils.storage import Record, record_if_any

_SPLIT_SIZES = ("num_attention_heads", "num_key_value_heads", "intermediate_size")


class LmTask(LanguageTask, PackedTask):
    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        # A chat is never cut between rows, since its answer would lose the question.
        self._packs = bool(info.get("only_documents"))
        self._is_mixed = bool(info.get("documents_and_chats"))
        self._packs_whole_samples = settings.model.pack and not self._packs
        self.unit = "tokens" if self._packs or self._is_mixed or settings.model.pack else "samples"
        self._lengths: dict[str, Positions] = {}
        self._keeps_samples_apart: bool | None = None
        self._embedded: float = math.inf
        self._most_passes = 0

    @property
    def _is_from_scratch(self) -> bool:
        start = self.start
        return start.run is None and not (start.base and self.settings.model.pretrained)

    def load_tokenizer(self) -> Any:
        name = self.settings.model.tokenizer
        if self.start.run or (self.start.base and not name):
            return super().load_tokenizer()
        if name in (None, BYTES):
            return scratch.byte_tokenizer()
        return load(AutoTokenizer, name, self.revisions.get(name), key="tokenizer")

    def load_config(self) -> Any:
        if not self.start.base:
            return scratch.bare_config(self.start.changes, self.tokenizer)
        config = super().load_config()
        if self._is_from_scratch and self.settings.model.tokenizer:
            config.get_text_config().update(scratch.keys_from(self.tokenizer) | self.start.changes)
        return config

    def base_model(self) -> Any:
        if not self._is_from_scratch:
            model = super().base_model()
            for weight in model.parameters():  # Mapped from their file, they may be unaligned.
                weight.data = weight.data.clone()
            return model
        if self.settings.model.lora.enabled:
            raise StudyError("LoRA would leave random weights as they are. Remove model.lora")
        model = AutoModelForCausalLM.from_config(self.load_config(), dtype=torch.float32)
        model.config.architectures = [type(model).__name__]
        return model

    def build_model(self) -> nn.Module:
        wanted, model = self.settings.model, self.base_model()
        known = self._embedded = model.get_input_embeddings().num_embeddings
        if self.tokenizer.vocab_size > known:  # An added token, such as [PAD], may never occur.
            raise StudyError(
                f"the tokenizer has {len(self.tokenizer):,} tokens, and the model only {known:,}. "
                "Remove model.tokenizer, or the vocab_size in model.config"
            )
        if self._keeps_samples_apart is None:
            self._keeps_samples_apart = attention.keeps_samples_apart(model.eval())
        if wanted.attention != "auto":
            self._set_attention(model, wanted.attention)
        if wanted.activation_checkpointing:
            checkpoint_activations(model)
        return self.adapted(model).train()

    def _set_attention(self, model: Any, kernel: str) -> None:
        if self._keeps_samples_apart or kernel != "varlen":
            try:
                model.set_attn_implementation(kernel)
            except (ImportError, ValueError) as error:
                raise StudyError(
                    f"model.attention: {kernel} cannot be used ({describe(error)}). Install its "
                    "package, or remove the key."
                ) from error
        if model.config._attn_implementation != kernel:
            raise StudyError(f"{type(model).__name__} cannot use {kernel}. Remove model.attention")

    def tensor_parallel_plan(self) -> dict[str, Any]:
        from everyrank.tasks.language.tensor_parallel import plan_of

        return plan_of(self.load_config(), self.slice_count() or 1)

    def slice_count(self) -> int | None:
        config, ranks = self.load_config().get_text_config(), self.settings.tensor_parallel
        sizes = {k: size for k in _SPLIT_SIZES if isinstance(size := getattr(config, k, None), int)}
        if (count := slice_count(self.settings, sizes)) and count % ranks:
            raise StudyError(
                f"the model's sizes, {sizes}, give {count} tensor_slices, which is no multiple of "
                f"tensor_parallel ({ranks}). Set the two keys to numbers that divide the sizes"
            )
        # torch's own tensor parallelism cannot split an adapter, or keep heads apart.
        return count or (ranks if ranks > 1 else None)

    @cached_property
    def width(self) -> int:
        wanted, limit = self.settings.model.max_seq_len, self.context
        if wanted and limit and wanted > limit:
            raise StudyError(f"model.max_seq_len: the model takes {limit:,} tokens. Set no more")
        return wanted or min(USUAL_LENGTH, limit or USUAL_LENGTH)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.chats, self.width, self.settings.model.special_strings)

    def _has_documents(self, split: Path) -> bool:
        if not self._is_mixed:
            return self._packs
        if record := record_if_any(split.parent / DATASET, "dataset"):
            return bool(record["info"].get("only_documents"))
        return all("text" in sample for sample in ShardDataset(split))  # Of `everyrank evaluate`.

    def _tokens_folder(self, split: Path) -> Path | None:
        """None if the samples are tokenized as they are read."""
        is_stored = self._has_documents(split) and self.settings.tokenizer_keys()
        if not (is_stored and self.encoder.documents.digest):
            return None
        return split.parent / TOKENS / self.encoder.documents.digest[:16] / split.name

    def token_writer(self, split: Path, cores: int) -> TokenWriter | None:
        if (folder := self._tokens_folder(split)) is None:
            return None
        return TokenWriter(ShardDataset(split), folder, self.encoder.documents, cores)

    def open_split(self, folder: Path) -> ShardDataset:
        """Outside the pipeline, the first rank to come tokenizes, and the others wait for it."""
        tokens = self._tokens_folder(folder)
        if tokens and os.access(folder.parent, os.W_OK):
            if not is_complete(tokens) and (writer := self.token_writer(folder, cores=1)):
                writer.finish()
            return TokenDataset(folder, tokens, self.width, self.settings.model.shuffle_rows)
        split = super().open_split(folder)
        is_answered = folder.name != "train" and len(split) and self._has_accuracy(split[0])
        if is_answered and self.settings.has_sharded_weights:
            self._most_passes = max(self._most_passes, self._room_for(list(split)))
        return split

    def _inputs_of(self, whole: Encoded) -> int:
        """The last token of a whole sample is only a target."""
        return min(len(whole.tokens) - 1, self.width) or 1

    def _length(self, sample: Sample, is_document: bool) -> int:
        if is_document:
            return len(self.encoder.encode(sample).tokens)
        try:
            encoded = self.encoder.encode_or_refuse(sample)
        except BadFile:
            return 0  # It gets no row. `review_data` counts these, and says why.
        if self._is_mixed and encoded.is_scored is None:  # A document among chats stays whole.
            self._refuse_if_too_long(sample, encoded)
        return self._inputs_of(encoded) if self.unit == "tokens" else 1

    def _refuse_if_too_long(self, sample: Sample, encoded: Encoded) -> None:
        if (length := len(encoded.tokens)) > self.width and not self.settings.model.truncate:
            found = f"the sample {name_of(sample)} has {length:,} tokens"
            raise too_long(self.settings, self.width, found)

    def sample_lengths(self, split: ShardDataset, positions: Positions) -> Positions:
        """The index cannot hold a document's length, which depends on the model's tokenizer."""
        if isinstance(split, TokenDataset):
            return split.lengths(positions)
        if self.unit == "samples" and not skips_bad_samples(split):
            return np.ones(len(positions), np.int64)
        known = self._lengths.setdefault(split.manifest.fingerprint, np.full(len(split), -1))
        is_document = self._has_documents(split.folder)
        for position in np.sort(positions[known[positions] < 0]).tolist():
            known[position] = self._length(split[position], is_document)
        if not known[positions].any():
            self.encoder.encode(split[int(positions[0])])  # Nothing is left, and this says why.
        return known[positions]

    def rows(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        if not self._packs:
            order, lengths = order[lengths > 0], lengths[lengths > 0]
            if training and self._packs_whole_samples:
                return packing.shuffled(Bins(order, lengths, self.width), order, self.settings.seed)
            return WholeSamples(order, lengths)
        return self._rows_of_documents(order, lengths, training)

    def rows_of_split(self, split: ShardDataset, order: Positions, training: bool) -> Rows:
        if self._is_mixed and self._has_documents(split.folder):
            return self._rows_of_documents(order, self.sample_lengths(split, order), training)
        return super().rows_of_split(split, order, training)

    def _rows_of_documents(self, order: Positions, lengths: Positions, training: bool) -> Rows:
        if not training:
            return Windows(order, lengths, self.width)
        seed = self.settings.seed if self.settings.model.shuffle_rows else None
        return packing.packed_rows(order, lengths, self.width, seed)

    def _has_accuracy(self, sample: Sample) -> bool:
        return "question" in sample and self.settings.model.max_new_tokens > 0

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        if self.settings.model.special_strings == "auto":
            train = splits["train"]
            texts = ShardDataset(train.folder) if isinstance(train, TokenDataset) else train
            review_special_strings(self.encoder.documents, texts)
        if self._packs or (self._is_mixed and self._has_documents(splits["train"].folder)):
            return
        for name, split in splits.items():
            found = review_whole_samples(self.encoder, self.settings, self.width, name, split)
            for sentence in found:
                SAMPLES_NOT_WHOLE.report(sentence)
        held_out = {name: split for name, split in splits.items() if name != "train"}
        if held_out and self._has_accuracy(splits["train"][0]):
            require("math_verify", "grpo", "accuracy on prompts")
            accuracy.review_references(held_out, SAMPLES_NOT_WHOLE)

    def _segment(self, span: SampleSpan) -> packing.Segment:
        encoded = self.encoder.encode(span.sample)
        if self._packs or (self._is_mixed and encoded.is_scored is None):
            return encoded.segment(span.start, span.stop)
        self._refuse_if_too_long(span.sample, encoded)
        return encoded.segment(0, self._inputs_of(encoded))

    def _prompt(self, sample: Sample, room: int) -> list[int]:
        """Of a prompt that leaves the completion no room in the model, the end is kept."""
        prompt, limit = self.encoder.prompt(sample), self.context
        if limit is None:
            return prompt
        return prompt[-(limit - room) :]

    def _room_for(self, samples: list[Sample]) -> int:
        """Return how many tokens to generate at most: twice the longest reference, if more."""
        answers = [str(sample["answer"]) for sample in samples if "answer" in sample]
        lengths = (len(self.tokenizer.encode(answer)) for answer in answers)
        wanted = max(self.settings.model.max_new_tokens, 2 * max(lengths, default=0))
        return min(wanted, self.context // 2) if self.context else wanted

    def prepare(self, rows: list[Row], training: bool) -> packing.Batch:
        segments = [list(map(self._segment, row)) for row in rows]
        filled = [sum(len(segment.inputs) for segment in row) for row in segments]
        batch = packing.pack(segments, max(filled))
        if (last := int(max(batch["inputs"].max(), batch["targets"].max()))) >= self._embedded:
            raise StudyError(
                f"the data has the token {self.tokenizer.convert_ids_to_tokens(last)}, which has "
                "no embedding. Call model.resize_token_embeddings(len(tokenizer)), save "
                "the model, and name that folder in model.name"
            )
        is_scored = (batch["targets"] != packing.NO_TARGET).any(dim=0)
        batch["scored_places"] = len(is_scored) - int(is_scored.int().argmax())
        batch["padding"] = Mean(len(rows) * max(filled) - sum(filled), len(rows) * max(filled))
        if router_loss_weight(self.config):
            batch["is_token"] = torch.arange(max(filled)) < torch.tensor(filled)[:, None]
        if training:
            return batch
        # Of a sample's windows, the first stands for it.
        return batch | {"samples": [row[0].sample for row in rows if row[0].start == 0]}

    def count(self, batch: packing.Batch, rows: int) -> int:
        return batch["count"]

    def targets(self, batch: packing.Batch) -> Tensor:
        return packing.scored_targets(batch)

    def logits(self, model: nn.Module, batch: packing.Batch) -> Tensor:
        """Leave out the first places if no row has a target there, as in a shared prompt."""
        assert self._keeps_samples_apart is not None, "build_model finds this out"
        if self._keeps_samples_apart:
            return attention.packed_logits(model, batch, batch["scored_places"])
        return attention.unpacked_logits(model, batch)[:, -batch["scored_places"] :]

    def _cross_entropy(self, model: nn.Module, batch: packing.Batch) -> Tensor:
        targets = batch["targets"][:, -batch["scored_places"] :]
        return packing.summed_loss(self.logits(model, batch), targets)

    def loss(self, model: nn.Module, batch: packing.Batch) -> Tensor | Loss:
        metrics = {"padding": batch["padding"]} if self._packs_whole_samples else {}
        if not (weight := router_loss_weight(self.config)):
            total = self._cross_entropy(model, batch)
            return Loss(total, metrics) if metrics else total
        logits, router_loss = attention.logits_and_router_loss(model, batch)
        router_loss = router_loss * batch["count"]  # It is a mean, and the loop expects sums.
        total = packing.summed_loss(logits, batch["targets"]) + weight * router_loss
        return Loss(total, metrics | {"router_loss": router_loss})

    def _complete(self, model: nn.Module, batch: packing.Batch) -> sampling.Completions:
        device, room = batch["inputs"].device, self._room_for(batch["samples"])
        padded = left_padded([self._prompt(sample, room) for sample in batch["samples"]])
        complete = sampling.complete if device.type == "cpu" else device_sampling.complete
        prompts, mask = (padded[name].to(device) for name in ("prompts", "prompt_mask"))
        return complete(model, prompts, mask, None, sampling.Sampling(room, self.stop_tokens))

    def evaluate(self, model: nn.Module, batch: packing.Batch) -> dict[str, Any]:
        results, samples = {"loss": self._cross_entropy(model, batch)}, batch["samples"]
        if not (samples and self._has_accuracy(samples[0])):
            return results
        made = self._complete(model, batch)
        # With sharded weights, ranks that are still writing need this one for every forward pass.
        for _ in range(self._most_passes - made.passes):
            model(input_ids=batch["inputs"][:1, :1], use_cache=False)
        return results | accuracy.score(samples, self.read_out(made)[0], made.ended.tolist())

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        results = packing.with_perplexity(results)
        return accuracy.with_interval(results) if "accuracy" in results else results

    def review_result(self, evaluations: list[Record]) -> list[str]:
        accuracy.review_evaluations(evaluations, "Lower optimizer.lr, or train for less.")
        return []

    def predict(self, model: nn.Module, batch: packing.Batch) -> list[dict[str, Any]]:
        if not self.settings.model.max_new_tokens:
            raise StudyError("this run has model.max_new_tokens: 0, and so completes nothing")
        return self.predictions_of(self._complete(model, batch))
