"""The keys and defaults of `task: grpo`."""

import ast
from typing import Any, Literal, Self

from pydantic import model_validator

from everyrank.data.sources.settings import DatasetKind
from everyrank.tasks.grpo.signatures import arguments_of, signature_in_source
from everyrank.tasks.language.settings import LanguageModel, PostTraining
from everyrank.tasks.settings import Footprint
from everyrank.utils.errors import StudyError, require
from everyrank.utils.import_graph import names_read_by
from everyrank.utils.settings import (
    Count,
    NonNegative,
    PathOrName,
    Positive,
    Probability,
    Share,
    merged,
)
from everyrank.utils.user_code import definition_of, is_user_code, split_reference

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REWARDS = ("accuracy", "format", "steps", "length")


class GrpoModel(LanguageModel):
    """`model` for `grpo`."""

    name: PathOrName | None = DEFAULT_MODEL
    """A Hugging Face name or a folder. With a run in `init_from`, the default is its model."""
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
    sampler: Literal["auto", "plain", "merged", "cuda_graph"] = "auto"
    """`auto` is `plain` on a CPU, and elsewhere `merged`, which needs a copy of the weights."""
    clip: Probability = 0.2
    """How far a token's probability ratio may move from 1 and still count."""
    kl: NonNegative = 0.0
    """The weight of the KL term against the model that the run started from."""
    rewards: dict[str, float] = {"accuracy": 1.0}
    """Weights for `accuracy`, `format`, `steps`, `length`, or your own `file.py:function`."""
    reward_messages: bool = False
    """Give rewards in TRL's form lists of messages, also where the prompts are plain text."""
    reward_timeout: Positive | None = None
    """Seconds that one call of your own reward may take; by default half of `stall_timeout`."""

    def reward_columns(self) -> dict[str, str]:
        """Return each reward's column. Functions of one name are told apart by their files."""
        short = [reference.rpartition(":")[2] for reference in self.rewards]
        columns: dict[str, str] = {}
        for reference, name in zip(self.rewards, short, strict=True):
            has_twin = is_user_code(reference) and short.count(name) > 1
            file = f"{split_reference(reference)[0].stem}_" if has_twin else ""
            column = f"reward_{file}{name}"
            columns[reference] = (
                f"{column}_{len(columns)}" if column in columns.values() else column
            )
        return columns

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.group_size < 2:
            raise ValueError("advantages compare completions; make group_size 2 or more")
        if not self.rewards:
            raise ValueError("name at least one reward, as in rewards: {accuracy: 1}")
        for name in self.rewards:
            if name not in _REWARDS and not is_user_code(name):
                raise ValueError(
                    f"unknown reward '{name}'; choose {', '.join(_REWARDS)} or file.py:function"
                )
        return self


class Grpo(PostTraining):
    implementation = "everyrank.tasks.grpo.task:GrpoTask"
    panels = "everyrank.tasks.language.panels:panels"
    results_version = 2
    trials = "everyrank.tasks.language.trials:grpo"
    memory_keys = ("model.completions_per_pass: 2", "lower model.max_new_tokens")
    dataset_kind = "prompts"

    model: GrpoModel = GrpoModel()

    @model_validator(mode="before")
    @classmethod
    def _model_comes_from_the_earlier_run(cls, given: Any) -> Any:
        earlier = isinstance(given, dict) and given.get("init_from")
        if not earlier or str(earlier).endswith(".safetensors"):
            return given
        return merged({"model": {"name": None}}, given)

    @model_validator(mode="after")
    def _graph_can_run(self) -> Self:
        if self.model.sampler == "cuda_graph" and self.device != "cuda":
            raise ValueError("cuda_graph needs device cuda; use sampler: auto")
        return self

    def check(self) -> None:
        super().check()
        if self.measures_accuracy:
            require("math_verify", "grpo", "the reward accuracy")

    @property
    def measures_accuracy(self) -> bool:
        is_chosen_by = str(self.best_by).endswith(("test_accuracy", "validation_accuracy"))
        return "accuracy" in self.model.rewards or is_chosen_by

    def check_dataset(self, dataset: DatasetKind) -> None:
        if self.measures_accuracy and getattr(dataset, "answer", "") is None:
            raise StudyError(f"{self.dataset} has no answers, which the reward accuracy needs")
        for reference in filter(is_user_code, self.model.rewards):
            definition = definition_of(reference)
            value = getattr(definition, "value", None)
            if isinstance(definition, ast.ClassDef) or isinstance(value, ast.Constant):
                raise StudyError(f"the reward {reference} is not a function. Name one")
            if signature := signature_in_source(definition):
                arguments_of(reference, signature, getattr(dataset, "keep", ()))

    def depends_on_length(self) -> bool:
        """A reward may read it from `trainer_state`."""
        read = names_read_by(list(filter(is_user_code, self.model.rewards)))
        return super().depends_on_length() or bool(read & {"max_steps", "num_train_epochs"})

    def code(self) -> list[str]:
        return [*super().code(), *filter(is_user_code, self.model.rewards)]

    def footprint(self) -> Footprint:
        wanted = self.model
        completions = self.micro_batch * (wanted.completions_per_pass or wanted.group_size)
        return self.footprint_of(tokens=completions * (wanted.max_new_tokens + 100))
