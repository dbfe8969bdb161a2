"""The keys and defaults of `task: lm`."""

from typing import Any, Literal, Self

from pydantic import model_validator

from everyrank.tasks.language.settings import (
    LanguageExperiment,
    LanguageModel,
    Lora,
    refuse_unfit_attention,
)
from everyrank.tasks.settings import Footprint
from everyrank.utils.errors import StudyError
from everyrank.utils.settings import Count, PathOrName, Whole
from everyrank.utils.user_code import is_user_code, load_reference

BYTES = "bytes"
USUAL_LENGTH = 1024


class LmModel(LanguageModel):
    """`model` for `lm`."""

    lora: Lora = Lora(enabled=False)
    """The adapter."""
    pretrained: bool = True
    """False takes the configuration and tokenizer of `name`, and draws the weights at random."""
    config: dict[str, Any] = {}
    """Changes to the configuration of `name`. Without a name, a whole one, with `model_type`."""
    tokenizer: PathOrName | None = None
    """A Hugging Face name, a folder, or `bytes`; by default that of `name`, or else `bytes`."""
    special_strings: Literal["auto", "text", "tokens"] = "auto"
    """What `<s>` and the like are in a document; by default tokens only if it starts with one."""
    max_seq_len: Count | None = None
    """Tokens in a row; by default 1,024, or the model's limit if that is lower."""
    shuffle_rows: bool = True
    """Take each epoch's packed rows in a random order, so that a step sees many documents."""
    pack: bool = False
    """Put several whole chats or prompts in each row. Documents are always packed."""
    truncate: bool = False
    """Cut off the end of a prompt's answer or a chat that is longer than a row, and not refuse."""
    max_new_tokens: Whole = 64
    """The longest completion, or twice the reference's length if that is more; 0 scores none."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2", "varlen"] = "auto"
    """`auto` is transformers' choice for the model, which is `sdpa` for most."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    def identity(self) -> dict[str, Any]:
        given = {key: value for key in ("config", "tokenizer") if (value := getattr(self, key))}
        return super().identity() | given | ({} if self.pretrained else {"pretrained": False})

    def sources(self) -> dict[str, str | None]:
        own = {} if self.tokenizer in (None, BYTES) else {str(self.tokenizer): None}
        return own | super().sources()


class Lm(LanguageExperiment):
    implementation = "everyrank.tasks.lm.task:LmTask"
    panels = "everyrank.tasks.language.panels:panels"
    trials = "everyrank.tasks.lm.trials:trials"
    keys_that_lay_out_rows = (
        "max_seq_len",
        "shuffle_rows",
        "pack",
        "name",
        "tokenizer",
        "special_strings",
    )
    memory_keys = (
        "model.activation_checkpointing: true",
        "model.lora: true",
        "lower model.max_seq_len",
    )
    has_known_sizes = mixes_fields = True
    dataset_kind = ("text", "prompts")
    task_defaults = {
        "global_batch": 8,
        "micro_batch": 2,
        "epochs": 1,
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "schedule": {"name": "cosine"},
        "clip_norm": 1.0,
    }

    model: LmModel = LmModel()

    def sizes_to_split(self) -> dict[str, int]:
        """They are in the model's configuration, which `check` looks at."""
        return {}

    @model_validator(mode="after")
    def _attention_can_run(self) -> Self:
        refuse_unfit_attention(self)
        return self

    def check(self) -> None:
        super().check()
        wanted = self.model
        if not (wanted.name or self.init_from or "model_type" in wanted.config):
            raise StudyError(
                "lm needs a model. Add model: {name: ...} with a Hugging Face name or a folder, "
                "or model: {config: {model_type: llama, ...}} to train one from scratch"
            )
        if wanted.name and "model_type" in wanted.config:
            raise StudyError("model.name and model.config.model_type each name a model. Keep one")
        is_split = self.tensor_slices or self.tensor_parallel > 1
        if is_split and not self.init_from:  # Only then is it worth importing torch.
            load_reference(self.implementation)(self, {}).tensor_parallel_plan()

    def tokenizer_keys(self) -> dict[str, Any] | None:
        if is_user_code(self.task):  # A subclass may read a sample's text, or tokenize otherwise.
            return None
        return self.model.model_dump(include={"name", "revision", "tokenizer", "special_strings"})

    def rows_of(self, samples: int, tokens: int | None, info: dict[str, Any]) -> int | None:
        if not info.get("only_documents"):
            return None if self.model.pack else samples
        return tokens and self.model.max_seq_len and -(-tokens // self.model.max_seq_len)

    def footprint(self) -> Footprint:
        return self.footprint_of(tokens=self.micro_batch * (self.model.max_seq_len or USUAL_LENGTH))
