"""The batches, loss and evaluation of `grpo`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerState

from everyrank.core.order import derive_seed
from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Loss, Mean
from everyrank.tasks.grpo import losses, rewards
from everyrank.tasks.grpo.custom_rewards import Group, kept_fields
from everyrank.tasks.grpo.settings import DEFAULT_MODEL, Grpo
from everyrank.tasks.language import accuracy, device_sampling, sampling
from everyrank.tasks.language.chats import naming
from everyrank.tasks.language.merging import merged_copy
from everyrank.tasks.language.scoring import log_probabilities
from everyrank.tasks.language.task import LanguageTask, left_padded
from everyrank.tasks.specialized import RolloutTask
from everyrank.utils.errors import TrainingError
from everyrank.utils.findings.training import SAMPLES_NOT_WHOLE, UNMATCHABLE_ANSWERS
from everyrank.utils.storage import Record

_STEPS_WITHOUT_SIGNAL = 3
# In nats a token. Rounding stays far below these, and a token without its context far above.
_MOST_SAMPLER_ERROR = {torch.bfloat16: 0.2, torch.float32: 0.01}
_STEPS_BETWEEN_SAMPLER_CHECKS = 32


def _autocast_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(device) else torch.float32


class GrpoTask(LanguageTask, RolloutTask):
    settings: Grpo
    headline = "reward"
    may_have_no_signal = True
    default_model = DEFAULT_MODEL

    def __init__(self, settings: Grpo, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        self._rewards = rewards.Rewards(settings.model, settings.stall_timeout)
        self._sampler_checked_at: int | None = None

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        self._rewards.review(splits["train"])
        for split in splits.values():
            for sample in split:  # A prompt that the template refuses is found now, and not later.
                self._prompt(sample)
        if self.settings.measures_accuracy:
            rewards.reference_answer(splits["train"][0])
            is_rewarded = "accuracy" in self.settings.model.rewards
            code = UNMATCHABLE_ANSWERS if is_rewarded else SAMPLES_NOT_WHOLE
            accuracy.review_references({"train": splits["train"]}, code)
            held_out = {name: split for name, split in splits.items() if name != "train"}
            accuracy.review_references(held_out, SAMPLES_NOT_WHOLE)

    def _prompt(self, sample: Sample) -> list[int]:
        with naming(sample):
            return self.chats.prompt(self.chats.chat_of(sample))

    def make_batch(self, samples: list[Sample], training: bool) -> dict[str, Any]:
        return left_padded(list(map(self._prompt, samples))) | {"samples": samples}

    def describe_row(self, batch: dict[str, Any], row: int) -> dict[str, str]:
        """For `everyrank preview`."""
        sample = batch["samples"][row]
        fields = [name for name in ("answer", *kept_fields(sample)) if name in sample]
        prompt = {"prompt": self.token_text(self._prompt(sample))}
        return {name: str(sample[name]) for name in fields} | prompt

    def _sampler(self, batch: dict[str, Any]) -> str:
        if (chosen := self.settings.model.sampler) != "auto":
            return str(chosen)
        return "plain" if batch["prompts"].is_cpu else "merged"

    def _complete(
        self, model: Any, batch: dict[str, Any], uniforms: Tensor | None
    ) -> sampling.Completions:
        wanted, sampler = self.settings.model, self._sampler(batch)
        how = sampling.Sampling(
            wanted.max_new_tokens, self.stop_tokens, wanted.temperature, wanted.top_p
        )
        given = (batch["prompts"], batch["prompt_mask"], uniforms, how)
        if sampler == "plain":
            return sampling.complete(model, *given)
        device = batch["prompts"].device.type
        dtype = _autocast_dtype(device)
        with torch.autocast(device, torch.bfloat16, enabled=False):
            static = sampler == "cuda_graph"
            return device_sampling.complete(merged_copy(model, dtype), *given, static=static)

    def _is_sampler_check_due(self, step: int) -> bool:
        """A new adapter is zero, and hides a sampler that drops it. So the check is repeated."""
        last = self._sampler_checked_at
        return last is None or step >= min(2 * last, last + _STEPS_BETWEEN_SAMPLER_CHECKS)

    def _check_sampler(self, model: Any, batch: dict[str, Any]) -> None:
        """A faster sampler has to give the probabilities of the model itself."""
        wanted, mask = self.settings.model, batch["mask"]
        scored = log_probabilities(model, batch, wanted.temperature, wanted.completions_per_pass)
        error = float(((scored - batch["sampled"]).abs() * mask).sum() / mask.sum())
        error *= min(1, wanted.temperature)
        if error > _MOST_SAMPLER_ERROR[_autocast_dtype(mask.device.type)]:
            raise TrainingError(
                f"the sampler {self._sampler(batch)} differs from the model's forward pass by "
                f"{error:.2f} nats a token. Set model.sampler: plain."
            )

    def _groups(self, samples: list[Sample], made: sampling.Completions, done: int) -> list[Group]:
        steps, each_epoch = self.run_state.steps, self.run_state.steps_per_epoch
        state = TrainerState(
            epoch=done / each_epoch,
            global_step=done,
            max_steps=steps,
            num_train_epochs=math.ceil(steps / each_epoch),
        )
        texts, tokens = self.read_out(made)
        size = len(texts) // len(samples)
        return [
            Group(sample, texts[first : first + size], tokens[first : first + size], state)
            for sample, first in zip(samples, range(0, len(texts), size), strict=True)
        ]

    def roll_out(self, model: Any, batch: dict[str, Any], step: int) -> dict[str, Any]:
        wanted, samples = self.settings.model, batch["samples"]

        def uniforms(sample: Sample) -> Tensor:
            generator = torch.Generator().manual_seed(
                derive_seed(self.settings.seed, step, sample[KEY])
            )
            shape = (wanted.group_size, wanted.max_new_tokens)
            return torch.rand(shape, generator=generator, dtype=torch.float64)

        device = batch["prompts"].device
        made = self._complete(model, batch, torch.cat(list(map(uniforms, samples))).to(device))
        completed = self._groups(samples, made, step - 1)
        scores = self._rewards.scores(completed)
        totals = self._rewards.totals(scores)
        groups = torch.tensor(totals, dtype=torch.float64).view(len(samples), -1)
        count = sum(len(tokens) for group in completed for tokens in group.tokens)
        batch = batch | {"tokens": made.tokens, "mask": made.mask, "ended": made.ended}
        batch |= {"sampled": made.log_probabilities, "rewards": groups, "count": count}
        batch["reward_means"] = self._rewards.means(scores)
        batch["advantages"] = losses.advantages(groups).float()
        if self._sampler(batch) != "plain" and self._is_sampler_check_due(step):
            self._check_sampler(model, batch)
            self._sampler_checked_at = step
        if wanted.kl:
            with self.reference_model(model) as reference:
                batch["reference"] = log_probabilities(
                    reference, batch, wanted.temperature, wanted.completions_per_pass
                )
        return batch

    def count(self, batch: dict[str, Any], rows: int) -> int:
        return batch.get("count", rows)

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        model.eval()  # With dropout, this would not be the policy that was sampled.
        total, kl = losses.loss_and_kl(model, batch, self.settings.model)
        groups, completions = batch["rewards"], len(batch["tokens"])
        metrics = {
            "reward": Mean(groups.nansum(), (~groups.isnan()).sum()),
            **batch["reward_means"],
            "completion_length": Mean(batch["count"], completions),
            "cut_off": Mean((~batch["ended"]).sum(), completions),
            "no_signal": Mean((~batch["advantages"].view_as(groups).any(dim=1)).sum(), len(groups)),
        }
        return Loss(total, metrics | ({"kl": kl} if self.settings.model.kl else {}))

    def advise(self, steps: list[Record]) -> str | None:
        if len(steps) != _STEPS_WITHOUT_SIGNAL or any(step["no_signal"] < 1 for step in steps):
            return None
        cut_off, reward = (
            sum(s.get(key) or 0 for s in steps) / len(steps) for key in ("cut_off", "reward")
        )
        if cut_off > 0.5:
            cause = f"{cut_off:.0%} of the completions are cut off; raise model.max_new_tokens"
        elif not self.settings.measures_accuracy:
            cause = "the reward is too coarse; give partial credit, or raise model.temperature"
        elif reward > 0:
            cause = "the questions are too easy, or model.temperature is too low"
        else:
            cause = "no answer is right; check the answers' form, or use a stronger model"
        return (
            f"no reward signal in {len(steps)} steps: within each group all completions scored "
            f"alike, so nothing is learnt. Most likely {cause}."
        )

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        samples = batch["samples"]
        made = self._complete(model, batch, None)
        groups = self._groups(samples, made, self.step)
        scores, texts = self._rewards.scores(groups), [group.texts[0] for group in groups]
        totals = [None if math.isnan(total) else total for total in self._rewards.totals(scores)]
        given = [total for total in totals if total is not None]
        results: dict[str, Any] = {"reward": Mean(math.fsum(given), len(given))}
        results |= self._rewards.means(scores)
        if self.settings.measures_accuracy:
            results |= accuracy.score(samples, texts, made.ended.tolist())
        else:
            results["examples"] = [
                {"question": sample["question"], "completion": text}
                for sample, text in zip(samples, texts, strict=True)
            ]
        by_text = {(s["question"], t): r for s, t, r in zip(samples, texts, totals, strict=True)}
        for example in results["examples"]:
            example["reward"] = by_text[example["question"], example["completion"]]
        return results

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        if "accuracy" in results:
            return accuracy.with_interval(results)
        return accuracy.with_few_examples(results)

    def review_result(self, evaluations: list[Record]) -> list[str]:
        advice = "Lower optimizer.lr, set model.kl, or give the reward accuracy more weight."
        accuracy.review_evaluations(evaluations, advice)
        return []

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        return self.predictions_of(self._complete(model, batch, None))
