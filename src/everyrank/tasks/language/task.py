"""Loads, adapts and exports a Hugging Face causal model, for `lm`, `dpo` and `grpo`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from everyrank.core.seeding import preserving_rng_state
from everyrank.tasks.language.chats import Chats
from everyrank.tasks.language.export import check_same_model, merge_adapter, probe_logits
from everyrank.tasks.language.hub_kernels import block_hub_kernels
from everyrank.tasks.language.sampling import Completions
from everyrank.tasks.language.start import ORIGIN, Start, find_start
from everyrank.tasks.settings import Experiment
from everyrank.tasks.specialized import FineTuningTask
from everyrank.utils.errors import StudyError, describe, require, suggest
from everyrank.utils.settings import expand_path

_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_AFTER_A_BAD_EXPORT = (
    "The last checkpoint has the trained weights. Upgrade transformers and peft, and run the same "
    "command again."
)


def load(kind: Any, name: str, revision: str | None, key: str = "name", **options: Any) -> Any:
    folder = expand_path(name)
    try:
        source = folder if folder.is_dir() else name
        return kind.from_pretrained(source, revision=revision, trust_remote_code=False, **options)
    except (ImportError, OSError, ValueError) as error:
        raise StudyError(
            f"model.{key}: {name} cannot be loaded ({describe(error)}). Check the name, or "
            "download the model elsewhere and give its folder."
        ) from error


def refuse_unknown_keys(config: Any, changes: dict[str, Any]) -> None:
    """transformers stores a misspelt key, and builds the model without it."""
    for key in changes:
        if not hasattr(config, key):
            raise StudyError(
                f"model.config: {config.model_type} has no key '{key}'; "
                f"{suggest(key, config.to_dict())}"
            )


def _unfit_for_lora(model: Any) -> list[str]:
    """Name the linear layers that peft's `all-linear` chooses and then fails on.

    A router returns a tuple, and Mamba reads the weights of two projections directly.
    """
    read_directly = (".out_proj", ".dt_proj") if model.config.model_type in _MAMBA_TYPES else ()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        if type(module).__name__.endswith("Router") or name.endswith(read_directly)
    ]


def left_padded(prompts: list[list[int]]) -> dict[str, Any]:
    width = max(map(len, prompts))
    return {
        "prompts": torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts]),
        "prompt_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
    }


class LanguageTask(FineTuningTask):
    evaluates_at_start = True
    default_model: str | None = None
    """For weights in `init_from` that do not say what model they are of."""

    def __init__(self, settings: Experiment, info: dict[str, Any]) -> None:
        super().__init__(settings, info)
        block_hub_kernels()
        logging.disable_progress_bar()
        self.saves_frozen_weights = not settings.model.lora.enabled
        self._reference: Any = None

    @cached_property
    def start(self) -> Start:
        return find_start(self.settings, self.starting_weights, self.revisions, self.default_model)

    @cached_property
    def loads_starting_weights(self) -> bool:  # type: ignore[override]
        """Weights of the same form, whole or an adapter, are loaded as for any other task."""
        start = self.start
        return start.run is not None and start.run_is_adapter != self.settings.model.lora.enabled

    def _from_base(self, kind: Any, **options: Any) -> Any:
        assert self.start.base
        return load(kind, self.start.base, self.start.revision, **options)

    def load_tokenizer(self) -> Any:
        if self.start.run:
            return load(AutoTokenizer, str(self.start.run), None)
        return self._from_base(AutoTokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.load_tokenizer()
        # Given a folder without a tokenizer's files, transformers makes an empty one.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise StudyError(
                f"model.name: {self.start.run or self.start.base} has no tokenizer. Save one there"
            )
        return tokenizer

    def load_config(self) -> Any:
        refuse_unknown_keys(self._from_base(AutoConfig), self.start.changes)
        return self._from_base(AutoConfig, **self.start.changes)

    @cached_property
    def config(self) -> Any:
        """Of the language model, which a model for several media has inside its own."""
        return self.load_config().get_text_config()

    @property
    def context(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Chat models end a turn with one token and a text with another, and list them apart."""
        configs, start = [self.tokenizer, self.config], self.start
        if start.base:
            folder, revision = expand_path(start.base), start.revision or "main"
            with suppress(OSError):  # The file is optional.
                source = folder if folder.is_dir() else start.base
                configs.append(GenerationConfig.from_pretrained(source, revision=revision))
        named = [getattr(config, "eos_token_id", None) for config in configs]
        listed = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        if not listed:
            raise StudyError(f"model.name: {start.base} names no end-of-text token")
        return sorted({token for ids in listed for token in ids})

    @cached_property
    def chats(self) -> Chats:
        return Chats(self.tokenizer, self.settings.model, self.stop_tokens)

    def base_model(self) -> Any:
        options = {"config": self.load_config()} if self.start.changes else {}
        return self._from_base(
            AutoModelForCausalLM, dtype=torch.float32, use_kernels=False, **options
        )

    def adapted(self, model: Any) -> Any:
        """Give the model a new adapter, or merge an earlier run's into it, as the settings ask."""
        lora, start = self.settings.model.lora, self.start
        if lora.enabled:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(
                "CAUSAL_LM",
                r=lora.rank,
                lora_alpha=lora.alpha,
                target_modules=list(lora.targets) or "all-linear",
                exclude_modules=None if lora.targets else _unfit_for_lora(model) or None,
            )
            try:
                return get_peft_model(model, config, revision=start.revision)
            except ValueError as error:
                raise StudyError(f"model.lora.targets: {describe(error)}") from error
        if start.run_is_adapter:
            require("peft", "grpo", "starting from an adapter")
            from peft import PeftModel

            frozen = {id(weight) for weight in model.parameters() if not weight.requires_grad}
            with_adapter = PeftModel.from_pretrained(model, str(start.run), torch_device="cpu")
            model = merge_adapter(with_adapter, "Set model.lora: true to go on with the adapter.")
            for weight in model.parameters():
                weight.requires_grad_(id(weight) not in frozen)
        return model

    def build_model(self) -> nn.Module:
        return self.adapted(self.base_model())

    @contextmanager
    def reference_model(self, model: Any) -> Iterator[Any]:
        """Give the model that the run started from. A new adapter has only to be switched off."""
        has_lora = self.settings.model.lora.enabled
        if has_lora and (not self.settings.init_from or self.loads_starting_weights):
            with model.disable_adapter():
                yield model
            return
        device = next(model.parameters()).device
        if self._reference is None:
            assert self.run_state.first_model
            with preserving_rng_state(), torch.autocast(device.type, enabled=False):
                self._reference = self.run_state.first_model().eval()
            if has_lora and not self.settings.has_sharded_weights:
                for name, weight in self._reference.named_parameters():
                    if not weight.requires_grad:  # Only the adapter takes more memory.
                        weight.data = model.get_parameter(name).data
        yield self._reference.to(device)

    def read_out(self, made: Completions) -> tuple[list[str], list[list[int]]]:
        """Return each completion's text, and its tokens with the one that ends it."""
        facts = torch.stack([made.mask.sum(dim=1), made.ended.long()], dim=1)
        texts, ids = [], []
        for length, has_ended, *tokens in torch.cat([facts, made.tokens], dim=1).tolist():
            said = tokens[: length - has_ended]
            texts.append(self.tokenizer.decode(said, skip_special_tokens=True))
            ids.append(tokens[:length])
        return texts, ids

    def predictions_of(self, made: Completions) -> list[dict[str, Any]]:
        texts, ended = self.read_out(made)[0], made.ended.tolist()
        return [{"prediction": t, "cut_off": not e} for t, e in zip(texts, ended, strict=True)]

    def token_text(self, tokens: list[int]) -> str:
        """For `everyrank preview`."""
        return self.tokenizer.decode(tokens)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the model for transformers or peft, and check that they load it as it is."""
        super().export(weights, folder)
        self.tokenizer.save_pretrained(folder)
        (folder / ORIGIN).write_text(json.dumps(self.start.as_record(), indent=1) + "\n")
        lora, expected = self.settings.model.lora, self._save_model(weights, folder)
        if not lora.enabled:
            self._check_saved(folder, expected)
            return
        from peft import PeftModel

        model = PeftModel.from_pretrained(self.base_model(), str(folder), torch_device="cpu")
        check_same_model(model, expected, "the adapter, as peft loads it,", _AFTER_A_BAD_EXPORT)
        if lora.merge:
            advice = "Remove model.lora.merge, and use the adapter."
            merge_adapter(model, advice).save_pretrained(folder / "merged")
            self.tokenizer.save_pretrained(folder / "merged")
            del model  # One copy in memory at a time.
            self._check_saved(folder / "merged", expected)

    def _save_model(self, weights: dict[str, Tensor], folder: Path) -> Tensor:
        """Return the trained model's `probe_logits`."""
        model: Any = self.build_model()
        model.load_state_dict(weights, strict=False)
        if self.settings.model.lora.enabled:
            from peft import get_peft_model_state_dict

            adapter = get_peft_model_state_dict(model, save_embedding_layers=False)
            save_file(adapter, folder / "adapter_model.safetensors", metadata={"format": "pt"})
            model.peft_config["default"].save_pretrained(folder)
        else:
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
        return probe_logits(model)

    def _check_saved(self, folder: Path, expected: Tensor) -> None:
        model = load(AutoModelForCausalLM, str(folder), None, dtype=torch.float32)
        description = f"the exported {type(model).__name__}, as transformers loads it,"
        check_same_model(model, expected, description, _AFTER_A_BAD_EXPORT)
