"""Errors that a user can act on. Each names the file, the cause and the fix."""

import difflib
import errno
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NoReturn

CAN_GO_ON = 75
"""The exit status of a rank that is to be started again, which is EX_TEMPFAIL."""

_CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM)


class EveryrankError(Exception):
    """A fault in the input or the surroundings, shown without a traceback."""


class StudyError(EveryrankError):
    """The study asks for something that cannot be done."""


class DataError(EveryrankError):
    """A source, or something stored from it, cannot be used."""


class Unreadable(DataError):
    """A stored file may well be whole, but this process cannot read it, or not just now."""


class ShardError(DataError):
    """A shard is damaged, or is not the one that its manifest describes."""


class BadFile(DataError):
    """One source file cannot become a sample. The message is the reason; callers add the name."""


class TrainingError(EveryrankError):
    """A run cannot go on."""


class Diverged(TrainingError):
    """A loss, a gradient or a buffer is not finite."""


class Interrupted(TrainingError):
    """A run was told to stop, and has saved its last step."""


def bullets(lines: Iterable[str]) -> str:
    return "".join(f"\n  - {line}" for line in lines)


def suggest(word: object, choices: Iterable[str]) -> str:
    known = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), known, n=1, cutoff=0.5)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(known)}"


def describe(error: BaseException) -> str:
    """Return a foreign exception as one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def cannot_write(error: OSError) -> str:
    return (
        f"{error.filename}: {error.strerror}. Make it accessible, or choose another folder, as "
        "with the study's key results."
    )


def require(module: str, extra: str, needed_by: str) -> None:
    """Refuse early when an optional package is missing, without paying for its import."""
    if find_spec(module) is None:
        raise StudyError(
            f"{needed_by} needs the package {module}, which is not installed. It comes with "
            f"everyrank's '{extra}' extra; in a checkout: pip install -e '.[{extra}]'"
        )


@contextmanager
def reported(status: int = 1, leave: Callable[[int], NoReturn] = sys.exit) -> Iterator[None]:
    """At an entry point, turn our errors into a message and an exit status."""
    try:
        yield
    except EveryrankError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        leave(status)
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        print(f"error: {cannot_write(error)}", file=sys.stderr, flush=True)
        leave(status)
