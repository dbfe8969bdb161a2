"""The batches, loss and evaluation of `dpo`, with the tokens and the loss of TRL's default."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from everyrank.data.shards.codec import Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Loss
from everyrank.tasks.dpo.settings import Dpo
from everyrank.tasks.language import accuracy
from everyrank.tasks.language.chats import naming
from everyrank.tasks.language.scoring import log_probabilities
from everyrank.tasks.language.task import LanguageTask, left_padded
from everyrank.tasks.specialized import RolloutTask
from everyrank.utils.errors import BadFile
from everyrank.utils.storage import Record

_SIDES = ("chosen", "rejected")


def _words(value: Any) -> str:
    return value if isinstance(value, str) else value[-1]["content"]


class DpoTask(LanguageTask, RolloutTask):
    settings: Dpo

    def _tokens(self, sample: Sample) -> list[list[int]]:
        """Return the prompt's tokens, and those of the prompt with each answer."""
        if "messages" in sample:
            chat = self.chats.chat_of(sample)
            whole = (
                self.chats.chat_of(sample | {"messages": sample["messages"] + sample[side]})
                for side in _SIDES
            )
            return [self.chats.prompt(chat), *map(self.chats.conversation, whole)]
        end = self.tokenizer.decode([self.chats.end_token])
        texts = (sample["prompt"] + sample[side].removesuffix(end) + end for side in _SIDES)
        return [self.chats.tokenize(text, True)[0] for text in (sample["prompt"], *texts)]

    def encode(self, sample: Sample) -> list[list[int]]:
        """Return the prompt and both answers. Tokens may merge where they meet."""
        wanted = self.settings.model
        limit = min(wanted.max_seq_len, self.context or wanted.max_seq_len)
        with naming(sample):
            prompt, *whole = tokens = self._tokens(sample)
            shared = len(os.path.commonprefix(tokens))  # noqa: RUF071
            longest = max(map(len, whole))
            if not shared:
                raise BadFile("its prompt has no token of its own")
            if longest > limit and not wanted.truncate:
                raise BadFile(
                    f"has {longest:,} tokens, {shared:,} of them in its prompt, and {limit:,} fit. "
                    "Raise model.max_seq_len, or set model.truncate: true to cut it"
                )
        start = 0 if shared < limit else shared - (limit + 1) // 2
        return [prompt[start:shared], *(ids[shared : start + limit] for ids in whole)]

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        for split in splits.values():
            for sample in split:
                self.encode(sample)

    def make_batch(self, samples: list[Sample], training: bool) -> dict[str, Any]:
        encoded = list(map(self.encode, samples))
        answers = [torch.tensor(ids, dtype=torch.int64) for _, *pair in encoded for ids in pair]
        return left_padded([prompt for prompt, *_ in encoded]) | {
            "tokens": pad_sequence(answers, batch_first=True),
            "mask": pad_sequence([torch.ones(len(ids)) for ids in answers], batch_first=True),
            "samples": samples,
        }

    def describe_row(self, batch: dict[str, Any], row: int) -> dict[str, str]:
        """For `everyrank preview`."""
        texts = map(self.token_text, self.encode(batch["samples"][row]))
        return dict(zip(("prompt", *_SIDES), texts, strict=True))

    def _log_likelihoods(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """Return a row for each pair. Both answers share one pass over their prompt."""
        return (log_probabilities(model, batch) * batch["mask"]).sum(dim=1).view(-1, 2)

    def roll_out(self, model: nn.Module, batch: dict[str, Any], step: int) -> dict[str, Any]:
        with self.reference_model(model) as reference:
            return batch | {"reference": self._log_likelihoods(reference, batch)}

    def _scores(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Return each pair's. A tie, as all are before training, counts as half right."""
        found = self._log_likelihoods(model, batch)
        rewards = self.settings.model.beta * (found - batch["reference"])
        margins = rewards[:, 0] - rewards[:, 1]
        return {
            "loss": -functional.logsigmoid(margins),
            "accuracy": (margins.sign() + 1) / 2,
            "likelihood_accuracy": ((found[:, 0] - found[:, 1]).sign() + 1) / 2,
            "margin": margins,
        }

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        model.eval()  # With dropout, the model would differ from its reference before any update.
        sums = {name: values.sum() for name, values in self._scores(model, batch).items()}
        return Loss(sums.pop("loss"), sums)

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        scores = self._scores(model, self.roll_out(model, batch, 0))
        examples = [
            {"prompt": _words(sample.get("messages") or sample["prompt"])}
            | {side: _words(sample[side]) for side in _SIDES}
            | {"correct": margin > 0}
            for sample, margin in zip(batch["samples"], scores["margin"].tolist(), strict=True)
        ]
        return {name: values.sum() for name, values in scores.items()} | {"examples": examples}

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        return accuracy.with_interval(results)

    def review_result(self, evaluations: list[Record]) -> list[str]:
        accuracy.review_evaluations(evaluations, "Check which column is chosen, or lower the rate.")
        return []
