"""The keys and defaults of `task: grpo`."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator, model_validator

from everyrank.errors import require
from everyrank.own_code import is_own
from everyrank.settings import (
    Count,
    NonNegative,
    Positive,
    Probability,
    Settings,
    Share,
    expand_path,
)
from everyrank.sources.listing import source_files
from everyrank.tasks.settings import ALL_STRATEGIES, Experiment, Footprint


class Lora(Settings):
    """`model.lora` for `grpo`."""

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


class GrpoModel(Settings):
    """`model` for `grpo`."""

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name or a folder."""
    revision: str | None = None
    """A commit, tag or branch of that name; by default the commit that was first used."""
    group_size: Count = 8
    """Completions for each prompt."""
    completions_per_pass: Count | None = None
    """Saves memory: score only so many of each group at once, with activation checkpointing."""
    max_new_tokens: Count = 64
    """The longest completion."""
    temperature: Positive = 1.0
    """For sampling."""
    top_p: Share = 1.0
    """Draw from the likeliest tokens that together have this probability."""
    system_prompt: str | None = None
    """Goes before each question."""
    thinking: bool = False
    """The thinking mode of chat templates that have one, such as Qwen3's."""
    clip: Probability = 0.2
    """How far a token's probability ratio may move from 1 and still count."""
    kl: NonNegative = 0.0
    """The weight of the KL term against the model with its adapter off."""
    rewards: dict[str, float] = {"accuracy": 1.0}
    """Weights for `accuracy`, `format`, `length`, or your own `file.py:function`."""
    lora: Lora = Lora()
    """The adapter."""

    @field_validator("lora", mode="before", json_schema_input_type=Lora | bool)
    @classmethod
    def _lora_as_switch(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.group_size < 2:
            raise ValueError("advantages compare completions; make group_size 2 or more")
        if self.kl and not self.lora.enabled:
            raise ValueError("kl compares with the adapter off; turn lora on, or set kl to 0")
        if not self.rewards:
            raise ValueError("name at least one reward, as in rewards: {accuracy: 1}")
        for name in self.rewards:
            if name not in ("accuracy", "format", "length") and not is_own(name):
                raise ValueError(
                    f"unknown reward '{name}'; choose accuracy, format, length or file.py:function"
                )
        return self


class Grpo(Experiment):
    implementation = "everyrank.tasks.grpo.task:GrpoTask"
    panels = "everyrank.tasks.grpo.panels:panels"
    trials = "everyrank.tasks.grpo.trials:trials"
    memory_keys = ("model.completions_per_pass: 2", "lower model.max_new_tokens")
    run_files = ("adapter_*", "merged")
    dataset_kind = "prompts"
    strategies = ALL_STRATEGIES
    task_defaults = {
        "global_batch": 8,
        "micro_batch": 2,
        "epochs": 1,
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "clip_norm": 1.0,
    }

    model: GrpoModel = GrpoModel()

    def libraries(self) -> list[str]:
        return ["transformers", "peft", "math_verify"]

    def check(self) -> None:
        if self.model.lora.enabled:
            require("peft", "grpo", "grpo with LoRA")
        require("math_verify", "grpo", "grpo")

    def code(self) -> list[str]:
        return [*super().code(), *filter(is_own, self.model.rewards)]

    def starting_files(self) -> list[Path]:
        folder = expand_path(self.model.name)
        return list(source_files(folder).values()) if folder.is_dir() else []

    def hub_models(self) -> dict[str, str | None]:
        is_folder = expand_path(self.model.name).is_dir()
        return {} if is_folder else {self.model.name: self.model.revision}

    def footprint(self) -> Footprint:
        """Go by a size in the name, as in Qwen3-0.6B, or else by the files, as stored in bf16."""
        wanted = self.model
        if named := re.search(r"(?<![\d.])(\d+(?:\.\d+)?)([MB])\b", Path(wanted.name).name.upper()):
            millions = float(named[1]) * (1000 if named[2] == "B" else 1)
        else:
            stored = sum(path.stat().st_size for path in self.starting_files() if path.exists())
            millions = stored / 2e6 or 1000
        trained = millions / 50 if wanted.lora.enabled else millions
        completions = self.micro_batch * (wanted.completions_per_pass or wanted.group_size)
        megabytes_a_token = millions**0.5 / 4
        tokens = completions * (wanted.max_new_tokens + 100)
        return Footprint(millions, trained, tokens * megabytes_a_token)
