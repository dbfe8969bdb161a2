"""Pins each Hugging Face model to the commit that a results folder first used."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import StudyError, describe
from everyrank.utils.progress import echo
from everyrank.utils.storage import record_if_any, write_record
from everyrank.utils.user_code import is_user_code

_USE_THE_HUB = {"transformers", "huggingface_hub", "timm", "peft", "diffusers", "open_clip"}
_USE_THE_HUB |= {"sentence_transformers"}
_ACCESS = ("repo_type", "cache_dir", "token", "local_files_only")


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


def _commit(path: Path, key: str, find_newest: Callable[[], str]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".pins.lock")):
        commits = _read(path)
        if key not in commits:
            commits[key] = find_newest()
            write_record(path, "pins", {"commits": commits})
            echo(f"pinned {key} to the commit {commits[key]}, in {path}")
        return commits[key]


def pin(path: Path, settings: Experiment) -> None:
    for name, revision in settings.hub_models().items():
        _commit(path, _key(name, revision), partial(_newest_commit, name, revision))


def _at_pinned_commit(download: Any, commit_of: Callable[..., str]) -> Any:
    @wraps(download)
    def wrapper(*given: Any, **options: Any) -> Any:
        repo = str(given[0] if given else options.get("repo_id") or options["path_or_repo_id"])
        revision = str(options.get("revision") or "main")
        if not (Path(repo).exists() or re.fullmatch(r"[0-9a-f]{40}", revision)):
            access = {key: value for key, value in options.items() if key in _ACCESS and value}
            options["revision"] = commit_of(repo, None if revision == "main" else revision, access)
            options.pop("_commit_hash", None)
        return download(*given, **options)

    return wrapper


def _replace_everywhere(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)


@contextmanager
def pinning_downloads(
    settings: Experiment, path: Path | None, used: dict[str, str]
) -> Iterator[None]:
    """Pin what a custom task fetches from the Hub by itself, as with `from_pretrained`.

    `used` has the commits to keep to, and gains the others: from the pins in `path`, if given.
    """
    if not is_user_code(settings.task) or _USE_THE_HUB.isdisjoint(settings.libraries()):
        yield
        return
    from huggingface_hub import hf_hub_download, snapshot_download

    def commit_of(repo: str, revision: str | None, access: dict[str, Any]) -> str:
        def find_newest() -> str:  # This fetches no file, and returns a folder named by the commit.
            return Path(
                snapshot_download(repo, revision=revision, allow_patterns=[], **access)
            ).name

        if (key := _key(repo, revision)) not in used:
            used[key] = _commit(path, key, find_newest) if path else find_newest()
        return used[key]

    downloads: list[Any] = [hf_hub_download, snapshot_download]
    if find_spec("transformers"):  # It looks in the cache before it calls those.
        downloads.append(import_module("transformers.utils.hub").cached_files)
    with ExitStack() as stack:
        for original in downloads:
            wrapper = _at_pinned_commit(original, commit_of)
            _replace_everywhere(original.__name__, original, wrapper)
            stack.callback(_replace_everywhere, original.__name__, wrapper, original)
        yield
