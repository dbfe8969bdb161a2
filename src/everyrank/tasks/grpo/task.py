"""The batches, loss and evaluation of `grpo`."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from scipy import stats
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from everyrank.errors import StudyError, describe
from everyrank.exact.order import derive_seed
from everyrank.settings import expand_path
from everyrank.shards.codec import KEY, Sample
from everyrank.shards.reader import ShardDataset
from everyrank.storage import Record
from everyrank.tasks.base import Loss, Mean, Task
from everyrank.tasks.grpo import objective, rewards, sampling
from everyrank.tasks.settings import Experiment

_EXAMPLES_KEPT = 8
_STEPS_WITHOUT_SIGNAL = 3


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    low, high = stats.binomtest(round(share * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


class GrpoTask(Task):
    headline = "reward"
    generates = True
    may_have_no_signal = True
    evaluates_at_start = True
    saves_frozen_weights = False

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        logging.disable_progress_bar()
        self._rewards = rewards.Rewards(settings.model)

    def _pretrained(self, kind: Any, **options: Any) -> Any:
        name = self.settings.model.name
        folder = expand_path(name)
        try:
            source = folder if folder.is_dir() else name
            revision = self.revisions.get(name, self.settings.model.revision)
            return kind.from_pretrained(
                source, revision=revision, trust_remote_code=False, **options
            )
        except (OSError, ValueError) as error:
            raise StudyError(
                f"model.name: {name} cannot be loaded ({describe(error)}). Check the name, or "
                "download the model elsewhere and give its folder."
            ) from error

    @cached_property
    def tokenizer(self) -> Any:
        return self._pretrained(AutoTokenizer)

    def build_model(self) -> nn.Module:
        model = self._pretrained(AutoModelForCausalLM, dtype=torch.float32, use_kernels=False)
        lora = self.settings.model.lora
        if lora.enabled:
            from peft import LoraConfig, get_peft_model

            targets = list(lora.targets) or "all-linear"
            config = LoraConfig(
                "CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=targets
            )
            model = get_peft_model(
                model, config, revision=self.revisions.get(self.settings.model.name)
            )
        return model

    def review_data(self, splits: dict[str, ShardDataset]) -> None:
        rewards.review_references(splits)

    def _stop_tokens(self, model: Any) -> list[int]:
        """Chat models end a turn with one token and a text with another, and list them apart."""
        configs = (self.tokenizer, model.generation_config, model.config)
        named = [getattr(config, "eos_token_id", None) for config in configs]
        listed = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        if not listed:
            raise StudyError(f"model.name: {self.settings.model.name} names no end-of-text token")
        return sorted({token for ids in listed for token in ids})

    def _prompt(self, question: str) -> list[int]:
        wanted, tokenizer = self.settings.model, self.tokenizer
        turns = {"system": wanted.system_prompt, "user": question}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        if not tokenizer.chat_template:
            return tokenizer("\n\n".join(m["content"] for m in messages) + "\n")["input_ids"]
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=wanted.thinking
        )
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    def make_batch(self, samples: list[Sample], training: bool) -> dict[str, Any]:
        prompts = [self._prompt(sample["question"]) for sample in samples]
        width = max(map(len, prompts))
        return {
            "prompts": torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts]),
            "prompt_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
            "samples": samples,
        }

    def _complete(
        self, model: Any, batch: dict[str, Any], uniforms: Tensor | None
    ) -> tuple[sampling.Completions, list[str]]:
        prompts, stops = (batch["prompts"], batch["prompt_mask"]), self._stop_tokens(model)
        made = sampling.complete(model, *prompts, uniforms, self.settings.model, stops)
        lengths = (made.mask.sum(dim=1) - made.ended.long()).tolist()
        said = [row[:length] for row, length in zip(made.tokens.tolist(), lengths, strict=True)]
        return made, [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in said]

    def roll_out(self, model: Any, batch: dict[str, Any], step: int) -> dict[str, Any]:
        wanted, samples = self.settings.model, batch["samples"]

        def uniforms(sample: Sample) -> Tensor:
            generator = torch.Generator().manual_seed(
                derive_seed(self.settings.seed, step, sample[KEY])
            )
            shape = (wanted.group_size, wanted.max_new_tokens)
            return torch.rand(shape, generator=generator, dtype=torch.float64)

        device = batch["prompts"].device
        made, texts = self._complete(
            model, batch, torch.cat(list(map(uniforms, samples))).to(device)
        )
        asked = [sample for sample in samples for _ in range(wanted.group_size)]
        scores = [
            self._rewards.total(sample["question"], text, sample["answer"], length)
            for sample, text, length in zip(asked, texts, made.mask.sum(1).tolist(), strict=True)
        ]
        groups = torch.tensor(scores, dtype=torch.float64).view(len(samples), -1)
        batch = batch | {"tokens": made.tokens, "mask": made.mask, "ended": made.ended}
        batch |= {"sampled": made.log_probabilities, "rewards": groups}
        batch["advantages"] = objective.advantages(groups).float()
        if wanted.kl:
            with model.disable_adapter():
                batch["reference"] = objective.log_probabilities(
                    model, batch, wanted.temperature, wanted.completions_per_pass
                )
        return batch

    def count(self, batch: dict[str, Any], rows: int) -> int:
        return int(batch["mask"].sum()) if "mask" in batch else rows

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        model.eval()  # With dropout, this would not be the policy that was sampled.
        total, kl = objective.loss_and_kl(model, batch, self.settings.model)
        groups, completions = batch["rewards"], len(batch["tokens"])
        metrics = {
            "reward": Mean(groups.sum(), completions),
            "completion_length": Mean(batch["mask"].sum(), completions),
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

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        examples = [
            {key: sample[key] for key in ("question", "answer")}
            | {"completion": text, "correct": bool(rewards.accuracy_reward(text, sample["answer"]))}
            for sample, text in zip(
                batch["samples"], self._complete(model, batch, None)[1], strict=True
            )
        ]
        return {"accuracy": sum(example["correct"] for example in examples), "examples": examples}

    def summarise(self, results: dict[str, Any]) -> dict[str, Any]:
        low, high = wilson_interval(results["accuracy"], results["count"])
        examples = results["examples"][:: max(1, results["count"] // _EXAMPLES_KEPT)]
        interval = {"accuracy_ci_low": low, "accuracy_ci_high": high}
        return results | interval | {"examples": examples[:_EXAMPLES_KEPT]}

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        super().export(weights, folder)
        model: Any = self.build_model()
        self.tokenizer.save_pretrained(folder)
        if not self.settings.model.lora.enabled:
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
            return
        from peft import get_peft_model_state_dict

        model.load_state_dict(weights, strict=False)
        adapter = get_peft_model_state_dict(model, save_embedding_layers=False)
        save_file(adapter, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        model.peft_config["default"].save_pretrained(folder)
        if self.settings.model.lora.merge:
            model.merge_and_unload().save_pretrained(folder / "merged")
            self.tokenizer.save_pretrained(folder / "merged")
