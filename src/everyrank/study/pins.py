"""Pins each Hugging Face model to the commit that a results folder first used."""

from pathlib import Path

from filelock import FileLock

from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import StudyError, describe
from everyrank.utils.progress import echo
from everyrank.utils.storage import record_if_any, write_record


def _key(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def _read(path: Path) -> dict[str, str]:
    return (record_if_any(path, "pins") or {}).get("commits", {})


def pinned(path: Path, settings: Experiment) -> dict[str, str]:
    """Return the commits that are already pinned. This asks no server."""
    keys = {name: _key(name, revision) for name, revision in settings.hub_models().items()}
    commits = _read(path) if keys else {}
    return {name: commits[key] for name, key in keys.items() if key in commits}


def _newest_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    try:
        # Offline, this answers from the cache, whose folders are named after their commits.
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        raise StudyError(
            f"the model {name} cannot be fetched ({describe(error)}). Check the name, or "
            "download the model elsewhere and give its folder."
        ) from error


def pin(path: Path, settings: Experiment) -> None:
    for name, revision in settings.hub_models().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".pins.lock")):
            commits, key = _read(path), _key(name, revision)
            if key not in commits:
                commits[key] = _newest_commit(name, revision)
                write_record(path, "pins", {"commits": commits})
                echo(f"pinned {key} to the commit {commits[key]}, in {path}")
