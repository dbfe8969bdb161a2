"""Finds the model that a run starts from: the one that it names, or that of `init_from`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everyrank.tasks.language.settings import Lora
from everyrank.tasks.settings import WEIGHTS, Experiment
from everyrank.utils.errors import StudyError, describe
from everyrank.utils.settings import expand_path
from everyrank.utils.storage import sha256_of

ORIGIN = "origin.json"
_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class Start:
    base: str | None
    """The name or folder of the whole model. None for a bare configuration."""
    revision: str | None
    identity: dict[str, Any]
    """The keys with which the first run of the chain named its model."""
    run: Path | None = None
    """The earlier run, if the model is taken from it."""
    run_is_adapter: bool = False
    base_sha256: str | None = None
    """Set if the base is a run, which may be trained again or moved."""
    changes: dict[str, Any] = field(default_factory=dict)
    """To the base's configuration."""

    def as_record(self) -> dict[str, Any]:
        return {"model": self.identity, "base_sha256": self.base_sha256, "config": self.changes}


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StudyError(
            f"init_from: {path} cannot be read ({describe(error)}). Restore it from a copy."
        ) from error


def _is_same(key: str, ours: Any, theirs: Any) -> bool:
    if key in ("name", "tokenizer") and theirs and expand_path(ours).is_dir():
        return expand_path(ours).resolve() == expand_path(theirs).resolve()
    return bool(json.loads(json.dumps(ours)) == theirs)


def _refuse_another_model(run: Path, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key, value in ours.items():
        if not _is_same(key, value, theirs.get(key)):
            then = f"model.{key}: {theirs[key]}" if key in theirs else f"no model.{key}"
            raise StudyError(
                f"init_from: {run} was trained with {then}, and this experiment has {value}. "
                f"Remove model.{key} to continue that run's model. If the weights do belong to "
                "this one, add init_partial: true"
            )


def _refuse_another_adapter(run: Path, lora: Lora) -> None:
    """Its weights would load under another `alpha`, and mean something else."""
    adapter = _read(run / _ADAPTER)
    if (adapter["r"], adapter["lora_alpha"]) != (lora.rank, lora.alpha):
        raise StudyError(
            f"init_from: {run} has an adapter of another rank or alpha. To continue it, set "
            f"model.lora: {{rank: {adapter['r']}, alpha: {adapter['lora_alpha']:g}}}. For a new "
            "adapter, train that run with lora: {merge: true}, and start from its merged/ folder."
        )


def _find_base_run(run: Path, recorded: Path, sha256: str) -> Path:
    """Look where it was, and where it is if the results folder has moved."""
    moved = (folder.joinpath(*recorded.parts[-3:]) for folder in run.absolute().parents)
    for place in (recorded, *moved):
        if (place / WEIGHTS).is_file() and sha256_of(place / WEIGHTS) == sha256:
            return place
    raise StudyError(
        f"init_from: the adapter in {run} belongs to the weights in {recorded}, which are gone or "
        "have changed. Restore them, or train the adapter again."
    )


def _from_run(run: Path, origin: dict[str, Any]) -> Start:
    identity = origin.get("model", {})
    if not (run / _ADAPTER).exists():
        return Start(str(run.absolute()), None, identity, run, base_sha256=sha256_of(run / WEIGHTS))
    adapter, sha256 = _read(run / _ADAPTER), origin.get("base_sha256")
    base = adapter["base_model_name_or_path"]
    if sha256:
        base = str(_find_base_run(run, Path(base), sha256))
    changes = origin.get("config", {})
    return Start(base, adapter.get("revision"), identity, run, True, sha256, changes)


def _run_of(weights: Path | None) -> Path | None:
    """Return the folder of the weights, if that describes their model."""
    if weights is None or weights.name != WEIGHTS or not weights.is_file():
        return None
    describes = any((weights.parent / name).exists() for name in (_ADAPTER, "config.json"))
    return weights.parent if describes else None


def find_start(
    settings: Experiment, weights: Path | None, revisions: dict[str, str], default: str | None
) -> Start:
    wanted, run = settings.model, _run_of(weights)
    identity = wanted.identity()
    if settings.init_from and weights is None and (wanted.lora.enabled or not identity):
        raise StudyError(
            f"this run builds on init_from: {settings.init_from}, whose weights are gone or have "
            "changed. Restore them. A whole model also opens with transformers' from_pretrained."
        )
    if run and (run / _ADAPTER).exists() and wanted.lora.enabled:
        _refuse_another_adapter(run, wanted.lora)
    origin = _read(run / ORIGIN) if run and (run / ORIGIN).exists() else {}
    if run and (not identity or (origin and not settings.init_partial)):
        _refuse_another_model(run, identity, origin.get("model", {}))
        return _from_run(run, origin)
    name, changes = wanted.name or default, identity.get("config", {})
    if not (name or changes):
        raise StudyError(f"init_from: {weights} does not say what model it is of. Add model.name")
    return Start(name, revisions.get(name or "", wanted.revision), identity, changes=changes)
