"""Each task's own settings and defaults."""

from typing import Any, Literal, Self

from pydantic import model_validator

from everyrank.study.experiments import Experiment
from everyrank.study.fields import Count, NonNegative, Positive, Probability, Settings, Share, Whole

_ALL_STRATEGIES = ("exact", "ddp", "fsdp", "zero2", "zero3")


class CnnModel(Settings):
    """`model` for `cnn`."""

    architecture: str | None = None
    """A torchvision classifier such as `resnet18`, in place of the small built-in network."""
    dropout: tuple[Probability, Probability] = (0.5, 0.3)
    """Before the first and the second linear layer."""


class Cnn(Experiment):
    dataset_kind = "images"
    task_defaults = {"optimizer": {"weight_decay": 1e-4}}

    model: CnnModel = CnnModel()


class MlpModel(Settings):
    """`model` for `mlp`."""

    inputs: Count | None = None
    """By default the table's feature columns, which it has to equal."""
    hidden: Count = 32
    """Units between the two layers."""
    outputs: Count | None = None
    """By default 1 for two classes (binary cross-entropy), else one for each class."""
    activation: Literal["none", "relu", "gelu", "tanh"] = "none"
    """Between the two layers."""


class Mlp(Experiment):
    dataset_kind = "table"
    task_defaults = {"epochs": 20}

    model: MlpModel = MlpModel()

    def sizes_to_split(self) -> dict[str, int]:
        return {"hidden": self.model.hidden}


class Generate(Settings):
    """`model.generate` for `piano`: the music written after training."""

    samples: Whole = 2
    """Pieces to write."""
    tokens: Count = 400
    """New tokens in each; a note takes three or four."""
    temperature: Positive = 1.0
    """Lower is more predictable."""
    top_p: Share = 0.95
    """Draw from the likeliest tokens that together have this probability."""
    seed: Whole = 0
    """The same seed writes the same music."""
    prompt: str | None = None
    """A MIDI file to continue."""


_PRESET_KEYS = ("width", "layers", "heads", "feed_forward", "max_seq_len")
PIANO_PRESETS = {
    "tiny": (96, 2, 4, 256, 128),
    "small": (256, 4, 4, 704, 512),
    "medium": (512, 8, 8, 2048, 1024),
    "large": (768, 16, 6, 3072, 1024),
}


class PianoModel(Settings):
    """`model` for `piano`."""

    preset: Literal["tiny", "small", "medium", "large"] = "tiny"
    """Gives the five sizes below, unless they are set."""
    width: Count = 0
    """The hidden size."""
    layers: Count = 0
    """Decoder layers."""
    heads: Count = 0
    """Attention heads."""
    feed_forward: Count = 0
    """The feed-forward size."""
    max_seq_len: Count = 0
    """Tokens in a row."""
    dropout: Probability = 0.0
    """On the output of each attention and feed-forward block."""
    tie_embeddings: bool = False
    """Share one matrix between the input and the output."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """`auto` takes the fastest that is installed and fits the device."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    transpose: Whole = 0
    """Shift each training piece by up to this many semitones, anew each epoch."""
    generate: Generate = Generate()
    """The music written after training."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        sizes = PIANO_PRESETS.get(str(given.get("preset")), PIANO_PRESETS["tiny"])
        return dict(zip(_PRESET_KEYS, sizes, strict=True)) | given

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(
                f"make width ({self.width}) a multiple of twice the heads ({self.heads}): "
                "rotary positions need an even size for each head"
            )
        return self


class Piano(Experiment):
    dataset_kind = "midi"
    strategies = _ALL_STRATEGIES
    task_defaults = {
        "global_batch": 16,
        "micro_batch": 4,
        "epochs": 2,
        "optimizer": {"name": "adamw", "lr": 3e-3, "weight_decay": 0.01, "betas": (0.9, 0.95)},
        "schedule": {"name": "cosine", "warmup_steps": 20},
        "clip_norm": 1.0,
        "keep_best": True,
    }

    model: PianoModel = PianoModel()

    def sizes_to_split(self) -> dict[str, int]:
        return {"heads": self.model.heads, "feed_forward": self.model.feed_forward}

    @model_validator(mode="after")
    def _flash_attention_can_run(self) -> Self:
        fits = self.device == "cuda" and self.precision != "fp32"
        if self.model.attention == "flash_attention_2" and not fits:
            raise ValueError(
                "flash_attention_2 needs device cuda and precision bf16; use attention: auto"
            )
        return self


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
    group_size: Count = 8
    """Completions for each prompt."""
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

    @model_validator(mode="before")
    @classmethod
    def _lora_as_switch(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("lora"), bool):
            return given | {"lora": {"enabled": given["lora"]}}
        return given

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.group_size < 2:
            raise ValueError("advantages compare completions; make group_size 2 or more")
        if self.kl and not self.lora.enabled:
            raise ValueError("kl compares with the adapter off; turn lora on, or set kl to 0")
        if not self.rewards:
            raise ValueError("name at least one reward, as in rewards: {accuracy: 1}")
        for name in self.rewards:
            if name not in ("accuracy", "format", "length") and ".py:" not in name:
                raise ValueError(
                    f"unknown reward '{name}'; choose accuracy, format, length or file.py:function"
                )
        return self


class Grpo(Experiment):
    dataset_kind = "prompts"
    strategies = _ALL_STRATEGIES
    task_defaults = {
        "global_batch": 8,
        "micro_batch": 2,
        "epochs": 1,
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "clip_norm": 1.0,
    }

    model: GrpoModel = GrpoModel()


class OwnTask(Experiment):
    model: dict[str, Any] = {}


TASKS: dict[str, type[Experiment]] = {"cnn": Cnn, "mlp": Mlp, "piano": Piano, "grpo": Grpo}
