"""The batches, loss and evaluation of `grpo`."""

from typing import Any

import torch
from torch import Tensor, nn

from everyrank.core.order import derive_seed
from everyrank.data.shards.codec import KEY, Sample
from everyrank.data.shards.reader import ShardDataset
from everyrank.tasks.base import Loss, Mean
from everyrank.tasks.grpo import losses, rewards
from everyrank.tasks.grpo.settings import DEFAULT_MODEL
from everyrank.tasks.language import accuracy, device_sampling, sampling
from everyrank.tasks.language.merging import merged_copy
from everyrank.tasks.language.task import LanguageTask, left_padded
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import RolloutTask
from everyrank.utils.errors import TrainingError
from everyrank.utils.storage import Record

_STEPS_WITHOUT_SIGNAL = 3
# In nats a token. Rounding stays far below these, and a token without its context far above.
_MOST_SAMPLER_ERROR = {torch.bfloat16: 0.2, torch.float32: 0.01}
_STEPS_BETWEEN_SAMPLER_CHECKS = 32


def _autocast_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(device) else torch.float32


class GrpoTask(LanguageTask, RolloutTask):
    headline = "reward"
    may_have_no_signal = True
    default_model = DEFAULT_MODEL

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        self._rewards = rewards.Rewards(settings.model)
        self._sampler_checked_at: int | None = None

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        accuracy.review_references(splits)

    def make_batch(self, samples: list[Sample], training: bool) -> dict[str, Any]:
        prompts = [self.chats.prompt(self.chats.chat_of(sample)) for sample in samples]
        return left_padded(prompts) | {"samples": samples}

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
        scored = losses.log_probabilities(
            model, batch, wanted.temperature, wanted.completions_per_pass
        )
        error = float(((scored - batch["sampled"]).abs() * mask).sum() / mask.sum())
        error *= min(1, wanted.temperature)
        if error > _MOST_SAMPLER_ERROR[_autocast_dtype(mask.device.type)]:
            raise TrainingError(
                f"the sampler {self._sampler(batch)} differs from the model's forward pass by "
                f"{error:.2f} nats a token. Set model.sampler: plain."
            )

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
        texts, lengths = self.read_out(made)
        asked = [sample for sample in samples for _ in range(wanted.group_size)]
        scores = [
            self._rewards.total(sample["question"], text, sample["answer"], length)
            for sample, text, length in zip(asked, texts, lengths, strict=True)
        ]
        groups = torch.tensor(scores, dtype=torch.float64).view(len(samples), -1)
        batch = batch | {"tokens": made.tokens, "mask": made.mask, "ended": made.ended}
        batch |= {"sampled": made.log_probabilities, "rewards": groups, "count": sum(lengths)}
        batch["advantages"] = losses.advantages(groups).float()
        if self._sampler(batch) != "plain" and self._is_sampler_check_due(step):
            self._check_sampler(model, batch)
            self._sampler_checked_at = step
        if wanted.kl:
            with model.disable_adapter():
                batch["reference"] = losses.log_probabilities(
                    model, batch, wanted.temperature, wanted.completions_per_pass
                )
        return batch

    def count(self, batch: dict[str, Any], rows: int) -> int:
        return batch.get("count", rows)

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        model.eval()  # With dropout, this would not be the policy that was sampled.
        total, kl = losses.loss_and_kl(model, batch, self.settings.model)
        groups, completions = batch["rewards"], len(batch["tokens"])
        metrics = {
            "reward": Mean(groups.sum(), completions),
            "completion_length": Mean(batch["count"], completions),
            "cut_off": Mean((~batch["ended"]).sum(), completions),
            "no_signal": Mean((groups == groups[:, :1]).all(dim=1).sum(), len(groups)),
        }
        return Loss(total, metrics | ({"kl": kl} if self.settings.model.kl else {}))

    def advise(self, steps: list[Record]) -> str | None:
        if len(steps) != _STEPS_WITHOUT_SIGNAL or any(step["no_signal"] < 1 for step in steps):
            return None
        cut_off, reward = (sum(s[key] for s in steps) / len(steps) for key in ("cut_off", "reward"))
        if cut_off > 0.5:
            cause = f"{cut_off:.0%} of the completions are cut off; raise model.max_new_tokens"
        elif reward > 0:
            cause = "the questions are too easy, or model.temperature is too low"
        else:
            cause = "no answer is right; check the answers' form, or use a stronger model"
        return (
            f"no reward signal in {len(steps)} steps: within each group all completions scored "
            f"alike, so nothing is learnt. Most likely {cause}."
        )

    def _answers(self, model: nn.Module, batch: dict[str, Any]) -> list[str]:
        return self.read_out(self._complete(model, batch, None))[0]

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        return accuracy.score(batch["samples"], self._answers(model, batch))

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        return accuracy.with_interval(results)

    def review_result(self, evaluations: list[Record]) -> list[str]:
        advice = "Lower optimizer.lr, set model.kl, or give the reward accuracy more weight."
        return accuracy.warnings_of_a_fall(evaluations, advice)

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"prediction": text} for text in self._answers(model, batch)]
