"""The keys and defaults of `task: piano`."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from everyrank.tasks.language.settings import refuse_unfit_attention
from everyrank.tasks.settings import ALL_STRATEGIES, Experiment, FollowUp, Footprint
from everyrank.utils.errors import StudyError, require
from everyrank.utils.marks import NotInKey
from everyrank.utils.settings import (
    Count,
    NonNegative,
    PathOrName,
    Positive,
    Probability,
    Settings,
    Share,
    Whole,
    expand_path,
)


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
    prompt: PathOrName | None = None
    """A MIDI file to continue."""


class Sampling(Settings):
    """How an accompaniment is drawn, in evaluations and by `everyrank accompany` alike."""

    temperature: Positive = 0.8
    """Lower makes the pitches more predictable."""
    top_p: Share = 0.9
    """Draw from the likeliest pitches that together have this probability."""
    guidance: NonNegative = 1.0
    """Adds this many times the change that the melody makes to the logits of the pitches."""


class Accompany(Sampling):
    """`model.accompany` for `piano`: how each evaluation accompanies held-out melodies."""

    songs: Whole = 16
    """Held-out songs to accompany; 0 for none."""
    beats: Count | None = None
    """Beats of each, from the melody's first note; by default all."""


_PRESET_KEYS = ("width", "layers", "heads", "feed_forward", "max_seq_len")
PIANO_PRESETS = {
    "tiny": (96, 2, 4, 256, 128),
    "small": (256, 4, 4, 704, 512),
    "medium": (512, 8, 8, 2048, 1024),
    "large": (768, 16, 6, 3072, 1024),
}


_IF_NOT_ACCOMPANYING = NotInKey(lambda experiment: experiment.model.mode != "accompany")


class PianoModel(Settings):
    """`model` for `piano`."""

    mode: Literal["continue", "accompany"] = "continue"
    """`accompany` learns to play along with a melody, and needs a dataset that has one."""
    lookahead: Annotated[Whole, _IF_NOT_ACCOMPANYING] = 1
    """Beats of melody that `accompany` sees ahead: with 1, the beat that it is about to play."""
    pitch_classes: Annotated[bool, _IF_NOT_ACCOMPANYING] = True
    """For `accompany`: the embeddings start out alike for one pitch class, in both parts."""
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
    shuffle_rows: bool = True
    """Take each epoch's packed rows in a random order, so that a step sees many pieces."""
    dropout: Probability = 0.0
    """On the output of each attention and feed-forward block."""
    tie_embeddings: bool = False
    """Share one matrix between the input and the output."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2", "varlen"] = "auto"
    """`auto` takes the fastest that is installed and fits the device, but never `varlen`."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    transpose: Whole = 0
    """Shift each training piece by up to this many semitones, anew each epoch."""
    generate: Annotated[Generate, NotInKey(lambda e: e.model.mode == "accompany")] = Generate()
    """The music written after training."""
    accompany: Annotated[Accompany, _IF_NOT_ACCOMPANYING] = Accompany()
    """The accompaniments that are generated and scored in each evaluation."""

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
    implementation = "everyrank.tasks.piano.task:PianoTask"
    panels = "everyrank.tasks.piano.panels:panels"
    commands = "everyrank.tasks.piano.commands:add_commands"
    follow_up_keys = ("generate",)
    keys_that_lay_out_rows = ("max_seq_len", "shuffle_rows", "mode", "lookahead")
    trials = "everyrank.tasks.piano.trials:trials"
    memory_keys = ("model.activation_checkpointing: true", "lower model.max_seq_len")
    run_files = ("samples", "tokenizer.json")
    has_known_sizes = True
    dataset_kind = ("midi", "piano_roll")
    strategies = ALL_STRATEGIES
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

    @property
    def task_reference(self) -> str:
        if self.model.mode == "accompany" and self.implementation == Piano.implementation:
            return "everyrank.tasks.piano.accompaniment.task:AccompanimentTask"
        return super().task_reference

    def sizes_to_split(self) -> dict[str, int]:
        return {"heads": self.model.heads, "feed_forward": self.model.feed_forward}

    @model_validator(mode="after")
    def _attention_can_run(self) -> Self:
        refuse_unfit_attention(self)
        return self

    def libraries(self) -> list[str]:
        return ["transformers", "miditok", *(["flash_attn"] if self.device == "cuda" else [])]

    def check(self) -> None:
        if self.model.attention == "flash_attention_2":
            require("flash_attn", "flash", "attention: flash_attention_2")
        prompt = self.model.generate.prompt
        if prompt and not expand_path(prompt).is_file():
            raise StudyError(f"model.generate.prompt: {prompt} does not exist. Name a MIDI file")

    def follow_ups(self) -> dict[str, FollowUp]:
        wanted = self.model.generate
        if not wanted.samples or self.model.mode == "accompany":
            return {}
        prompts = (expand_path(wanted.prompt),) if wanted.prompt else ()
        function = "everyrank.tasks.piano.generate:write_samples"
        return {"generate": FollowUp(function, folder="samples", inputs=prompts)}

    def rows_of(self, samples: int, tokens: int | None, info: dict[str, Any]) -> int | None:
        if self.max_samples or self.model.mode == "accompany":
            return None
        return int(-(-info["training_tokens"] // self.model.max_seq_len))

    def footprint(self) -> Footprint:
        wanted = self.model
        width, wide = wanted.width, wanted.feed_forward
        millions = wanted.layers * width * (4 * width + 3 * wide) / 1e6 / self.tensor_parallel
        floats_a_token = wanted.layers * (16 * width + 4 * wide + wanted.heads * wanted.max_seq_len)
        tokens = self.micro_batch * wanted.max_seq_len
        return Footprint(millions, millions, 4 * tokens * floats_a_token / 1e6)
