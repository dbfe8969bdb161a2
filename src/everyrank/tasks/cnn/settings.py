"""The keys and defaults of `task: cnn`."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import field_validator, model_validator

from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.errors import StudyError, suggest
from everyrank.utils.marks import NotInKey
from everyrank.utils.settings import Count, PathOrName, Positive, Probability, Settings, expand_path

AUGMENTATIONS = (
    "crop",
    "flip",
    "vertical_flip",
    "resized_crop",
    "rotate",
    "color_jitter",
    "erase",
    "rand_augment",
    "trivial_augment",
)
CONFIG = "config.json"
WEIGHT_FILES = (WEIGHTS, "pytorch_model.bin")
_TORCHVISION = re.compile(r"torchvision|DEFAULT|IMAGENET1K_\w+")
_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(.+))?")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


class CnnModel(Settings):
    """`model` for `cnn`."""

    architecture: str | None = None
    """A torchvision classifier such as `resnet18`, in place of the small built-in network."""
    pretrained: PathOrName | None = None
    """Its first weights: `torchvision`, a name such as `IMAGENET1K_V1`, a Hub model, or a path."""
    mean: tuple[float, float, float] | None = None
    """Of red, green and blue from 0 to 1, in place of the pretrained model's or the data's."""
    std: tuple[Positive, Positive, Positive] | None = None
    """The deviations that go with `mean`."""
    resize: Count | None = None
    """Scale images inside the model, until their shorter side has this many pixels."""
    augment: tuple[str | dict[str, dict[str, Any]], ...] = ()
    """Changes to training images, such as `crop`, `flip` or `{RandomRotation: {degrees: 5}}`."""
    dropout: Annotated[
        tuple[Probability, Probability], NotInKey(lambda e: bool(e.model.architecture))
    ] = (0.5, 0.3)
    """Before the first and the second linear layer of the small built-in network."""

    @property
    def pretrained_on_hub(self) -> tuple[str, str | None] | None:
        """The repository and its revision, if that is what `pretrained` names."""
        name = self.pretrained or ""
        match = _REPOSITORY.fullmatch(name)
        is_path = name.endswith(_FILE_SUFFIXES) or expand_path(name).exists()
        return (match[1], match[2]) if match and not is_path else None

    @property
    def pretrained_path(self) -> Path | None:
        name = self.pretrained
        is_path = name and not (_TORCHVISION.fullmatch(name) or self.pretrained_on_hub)
        return expand_path(name) if name and is_path else None

    @property
    def pretrained_files(self) -> list[Path]:
        if (path := self.pretrained_path) is None or not path.is_dir():
            return [path] if path else []
        return [path / name for name in (CONFIG, *WEIGHT_FILES) if (path / name).exists()]

    @field_validator("pretrained", mode="before")
    @classmethod
    def _may_be_a_switch(cls, given: Any) -> Any:
        return {True: "torchvision", False: None}[given] if isinstance(given, bool) else given

    @field_validator("augment")
    @classmethod
    def _are_known(cls, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        for entry in entries:
            if isinstance(entry, str) and entry not in AUGMENTATIONS:
                raise ValueError(
                    f"there is no '{entry}'; {suggest(entry, AUGMENTATIONS)} "
                    "A class of torchvision is written as {RandomRotation: {degrees: 5}}"
                )
            if isinstance(entry, dict) and len(entry) != 1:
                raise ValueError("give each transform an entry of its own")
        return entries

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std, or neither")
        for key in ("pretrained", "mean"):
            if getattr(self, key) and not self.architecture:
                raise ValueError(f"{key} needs a torchvision network; add architecture: resnet18")
        return self


class Cnn(Experiment):
    trials = "everyrank.tasks.cnn.trials:trials"
    implementation = "everyrank.tasks.cnn.task:CnnTask"
    panels = "everyrank.tasks.cnn.panels:panels"
    dataset_kind = "images"
    task_defaults = {"optimizer": {"weight_decay": 1e-4}}

    model: CnnModel = CnnModel()

    def libraries(self) -> list[str]:
        return ["torchvision"]

    def starting_files(self) -> list[Path]:
        return self.model.pretrained_files

    def hub_models(self) -> dict[str, str | None]:
        return dict([hub]) if (hub := self.model.pretrained_on_hub) else {}

    def check(self) -> None:
        if (path := self.model.pretrained_path) and not path.exists():
            raise StudyError(
                f"model.pretrained: {path.absolute()} does not exist. Correct the path, or name "
                "torchvision or a Hub model such as timm/resnet18.a1_in1k"
            )
