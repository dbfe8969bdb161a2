"""The keys that say which Hugging Face model a task starts from, and how it is prompted."""

import re
from datetime import date
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator, model_validator

from everyrank.data.sources.listing import source_files
from everyrank.tasks.settings import ALL_STRATEGIES, Experiment, Footprint
from everyrank.utils.errors import require
from everyrank.utils.settings import Count, PathOrName, Positive, Settings, expand_path, merged

_ONLY_ON_CUDA = ("flash_attention_2", "varlen")


def refuse_unfit_attention(settings: Experiment) -> None:
    fits = settings.device == "cuda" and settings.precision != "fp32"
    if (kernel := settings.model.attention) in _ONLY_ON_CUDA and not fits:
        raise ValueError(f"{kernel} needs device cuda and precision bf16; use attention: auto")


class Lora(Settings):
    """`model.lora` for `lm`, `dpo` and `grpo`."""

    enabled: bool = True
    """False fine-tunes every weight."""
    rank: Count = 16
    """The rank of each update."""
    alpha: Positive = 32
    """Updates are scaled by `alpha / rank`."""
    targets: tuple[str, ...] = ()
    """Names of the layers to adapt; by default every linear layer but the output."""
    merge: bool = False
    """Also write the base model with the adapter merged in, to `merged/`."""


class LanguageModel(Settings):
    """What `model` has for `lm`, `dpo` and `grpo` alike."""

    name: PathOrName | None = None
    """A Hugging Face name or a folder; by default the model of the run in `init_from`."""
    revision: str | None = None
    """A commit, tag or branch of that name; by default the commit that was first used."""
    system_prompt: str | None = None
    """Goes before each question."""
    thinking: bool = False
    """The thinking mode of chat templates that have one, such as Qwen3's."""
    template_date: date = date(2024, 7, 26)
    """The day that a chat template sees as today, if it writes one, as Llama 3.2's does."""
    lora: Lora = Lora()
    """The adapter."""

    @field_validator("lora", mode="before", json_schema_input_type=Lora | bool)
    @classmethod
    def _lora_as_switch(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else given

    def identity(self) -> dict[str, Any]:
        """Return those of the given keys that say which model this is."""
        return {key: value for key in ("name", "revision") if (value := getattr(self, key))}

    def sources(self) -> dict[str, str | None]:
        """Return each name or folder that is loaded, with its revision."""
        return {self.name: self.revision} if self.name else {}


class LanguageExperiment(Experiment):
    run_files = ("adapter_*", "merged", "config.json", "generation_config.json", "chat_template.*")
    strategies = ALL_STRATEGIES

    @model_validator(mode="after")
    def _adapter_is_whole(self) -> Self:
        if self.freeze and self.model.lora.enabled:
            raise ValueError("LoRA freezes the model itself; use model.lora.targets, not freeze")
        return self

    def libraries(self) -> list[str]:
        return ["transformers", "peft", "math_verify"]

    def check(self) -> None:
        if self.model.lora.enabled:
            require("peft", "grpo", f"{self.task} with LoRA")

    def starting_files(self) -> list[Path]:
        folders = filter(Path.is_dir, map(expand_path, self.model.sources()))
        return [path for folder in folders for path in source_files(folder).values()]

    def hub_models(self) -> dict[str, str | None]:
        sources = self.model.sources().items()
        return {name: revision for name, revision in sources if not expand_path(name).is_dir()}

    def footprint_of(self, tokens: int) -> Footprint:
        """Go by a size in the name, as in Qwen3-0.6B, or else by the files, as stored in bf16."""
        name = Path(self.model.name or "").name.upper()
        if named := re.search(r"(?<![\d.])(\d+(?:\.\d+)?)([MB])\b", name):
            millions = float(named[1]) * (1000 if named[2] == "B" else 1)
        else:
            stored = sum(path.stat().st_size for path in self.starting_files() if path.exists())
            millions = stored / 2e6 or 1000
        trained = millions / 50 if self.model.lora.enabled else millions
        megabytes_a_token = millions**0.5 / 4
        return Footprint(millions, trained, tokens * megabytes_a_token)


class PostTraining(LanguageExperiment):
    """`dpo` and `grpo`. Their learning rate is TRL's, which is ten times as high for an adapter."""

    task_defaults = {
        "global_batch": 8,
        "micro_batch": 2,
        "epochs": 1,
        "optimizer": {"name": "adamw", "lr": 1e-5},
        "clip_norm": 1.0,
    }

    @model_validator(mode="before")
    @classmethod
    def _lower_rate_for_all_weights(cls, given: Any) -> Any:
        model = given.get("model") if isinstance(given, dict) else None
        lora = model.get("lora") if isinstance(model, dict) else None
        is_off = (lora.get("enabled") if isinstance(lora, dict) else lora) is False
        return merged({"optimizer": {"lr": 1e-6}}, given) if is_off else given
