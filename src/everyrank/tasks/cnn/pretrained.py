"""`model.pretrained`: fills all of a torchvision network but its head. No file can run code."""

import json
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from everyrank.data.sources.causes import abridged
from everyrank.tasks.cnn.model import head_of
from everyrank.tasks.cnn.settings import CONFIG, WEIGHT_FILES, CnnModel
from everyrank.tasks.weight_names import with_own_names
from everyrank.utils.errors import StudyError, bullets, describe, suggest

_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
# With their weights, torchvision turns on a second scaling inside these, which comes to this.
_RESCALED = {"googlenet": 0.5, "inception_v3": 0.5}


class Statistics(NamedTuple):
    mean: list[float]
    std: list[float]


def _torchvision_weights(architecture: str, name: str) -> Any:
    from torchvision import models

    choices = models.get_model_weights(architecture).__members__
    name = "DEFAULT" if name == "torchvision" else name
    if name not in choices:
        raise StudyError(f"{architecture} has no such weights; {suggest(name, choices)}")
    return choices[name]


def _torchvision_statistics(architecture: str, name: str = "DEFAULT") -> Statistics:
    if value := _RESCALED.get(architecture):
        return Statistics([value] * 3, [value] * 3)
    transforms = _torchvision_weights(architecture, name).transforms()
    return Statistics(list(transforms.mean), list(transforms.std))


def _from_torchvision(architecture: str, name: str) -> tuple[Any, Statistics]:
    weights = _torchvision_weights(architecture, name)
    try:
        stored = weights.get_state_dict(
            progress=False, check_hash=True, weights_only=True, map_location="cpu"
        )
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise StudyError(
            f"{weights.url} cannot be fetched or read ({describe(error)[:200]}). Download it "
            f"elsewhere, and put it in {Path(torch.hub.get_dir()) / 'checkpoints'}"
        ) from error
    return stored, _torchvision_statistics(architecture, name)


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise StudyError(
            "is damaged, or holds Python objects, and loading those could run code. Save only "
            "the state dict, best as safetensors."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, SafetensorError) as error:
        raise StudyError(f"is not a readable file of weights ({describe(error)[:200]}).") from error


def _tensors_in(stored: Any) -> dict[str, Tensor]:
    for key in ("state_dict", "model", "model_state_dict"):  # As training scripts wrap them.
        if isinstance(stored, dict) and isinstance(stored.get(key), dict):
            stored = stored[key]
    if not isinstance(stored, dict) or not all(isinstance(v, Tensor) for v in stored.values()):
        raise StudyError("holds no state dict. Save the model's state_dict() alone.")
    return {_OLD_DENSE_LAYER.sub(r"\1\2", str(name)): tensor for name, tensor in stored.items()}


def _hub_files(repository: str, revision: str | None) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str) -> dict[str, Path]:
        try:
            return {name: Path(hf_hub_download(repository, name, revision=revision))}
        except EntryNotFoundError:
            return {}  # The caller says what is lacking.
        except (OSError, ValueError) as error:
            raise StudyError(
                f"cannot be fetched ({describe(error)}). Check the name, or download the model "
                "elsewhere and give its folder."
            ) from error

    return fetch(CONFIG) | next(filter(None, map(fetch, WEIGHT_FILES)), {})


def _from_repository(architecture: str, files: dict[str, Path]) -> tuple[Any, Statistics | None]:
    weights = next((files[name] for name in WEIGHT_FILES if name in files), None)
    if weights is None:
        raise StudyError(f"has no {' or '.join(WEIGHT_FILES)} within reach. Name the file itself.")
    try:
        config = json.loads(files[CONFIG].read_bytes()) if CONFIG in files else {}
    except ValueError as error:
        raise StudyError(f"its {CONFIG} is damaged ({error}). Restore it.") from error
    # Some of timm's networks have torchvision's names for their weights, and compute otherwise.
    if (theirs := config.get("architecture", architecture)).removeprefix("tv_") != architecture:
        raise StudyError(f"is a {theirs}, and model.architecture is {architecture}. Change one.")
    block = config.get("pretrained_cfg", config)
    has_statistics = "mean" in block and "std" in block
    return _read(weights), Statistics(block["mean"], block["std"]) if has_statistics else None


def _fetch(wanted: CnnModel, revisions: dict[str, str]) -> tuple[Any, Statistics | None]:
    architecture, path = str(wanted.architecture), wanted.pretrained_path
    if hub := wanted.pretrained_on_hub:
        files = _hub_files(hub[0], revisions.get(hub[0], hub[1]))
        return _from_repository(architecture, files)
    if path is None:
        return _from_torchvision(architecture, str(wanted.pretrained))
    if path.is_dir():
        return _from_repository(architecture, {file.name: file for file in wanted.pretrained_files})
    return _read(path), None


def _fill(network: nn.Module, stored: dict[str, Tensor], architecture: str) -> None:
    own, head = network.state_dict(), f"{head_of(network)}."

    def body(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {n: t for n, t in weights.items() if not n.startswith((head, *_AUXILIARY))}

    given = body(with_own_names(stored, own))
    faults = {
        "missing": [n for n in body(own) if n not in given and "num_batches_tracked" not in n],
        "unexpected": [n for n in given if n not in own],
        "of another shape": [n for n in given if n in own and given[n].shape != own[n].shape],
    }
    if lines := [
        f"{len(names)} {what}: {abridged(names)}" for what, names in faults.items() if names
    ]:
        raise StudyError(
            f"does not fit torchvision's {architecture}:{bullets(lines)}\n"
            "Check model.architecture. To load only what fits, use init_from with init_partial."
        )
    network.load_state_dict(given, strict=False)


def load_pretrained(network: nn.Module, wanted: CnnModel, revisions: dict[str, str]) -> Statistics:
    """Return the normalisation that the weights were trained with."""
    architecture = str(wanted.architecture)
    try:
        stored, statistics = _fetch(wanted, revisions)
        weights = _tensors_in(stored)
        if {"normalise.mean", "normalise.std"} <= weights.keys():  # The file of an earlier run.
            ours = (weights.pop(f"normalise.{key}").expand(3).tolist() for key in ("mean", "std"))
            statistics = Statistics(*ours)
        _fill(network, weights, architecture)
        return statistics or _torchvision_statistics(architecture)
    except StudyError as error:
        raise StudyError(f"model.pretrained: {wanted.pretrained}: {error}") from error
