"""Calls a user's reward function on one prompt's completions, and checks what it returns."""

import asyncio
import copy
import inspect
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.text.settings import CHAT_FIELDS
from everyrank.tasks.grpo.signatures import arguments_of
from everyrank.tasks.language.chats import name_of
from everyrank.utils.errors import StudyError, TrainingError, describe
from everyrank.utils.user_code import load_reference

_CHARACTERS_SHOWN = 80


class Group(NamedTuple):
    """One prompt's completions."""

    sample: Sample
    texts: list[str]
    tokens: list[list[int]]
    """Those of each completion, with the one that ends it."""
    trainer_state: Any = None


def kept_fields(sample: Sample) -> list[str]:
    own = ("question", "answer", *CHAT_FIELDS)
    return [name for name in sample if name not in own and not name.startswith("__")]


class _TimedOut(BaseException):
    """Not an `Exception`, which a reward that runs other code is likely to catch."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A signal also interrupts a sleep, a wait for a subprocess, and a regular expression."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _TimedOut

    started, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)
    if time.monotonic() - started >= seconds:  # The function caught it, and its score is void.
        raise _TimedOut


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """A client or a semaphore that a reward keeps belongs to the loop that first used it."""
    return asyncio.new_event_loop()


def _ignore(*_: Any, **__: Any) -> None:
    """Stands for TRL's `log_extra` and `log_metric`."""


class CustomReward:
    def __init__(self, reference: str, seconds: float, as_messages: bool) -> None:
        self._reference, self._seconds, self._as_messages = reference, seconds, as_messages
        self._function = load_reference(reference)
        if not callable(self._function) or inspect.isclass(self._function):
            raise StudyError(f"the reward {reference} is not a function. Name one")
        self._signature = inspect.signature(self._function)

    def takes_answer(self, sample: Sample) -> bool:
        """Raises `StudyError` if the function needs a field that the sample lacks."""
        arguments = arguments_of(self._reference, self._signature, kept_fields(sample))
        return "answer" in arguments.positional or "answer" in self._signature.parameters

    def _fault(self, group: Group, what: str, advice: str) -> TrainingError:
        return TrainingError(
            f"the reward {self._reference} {what} on the prompt {name_of(group.sample)}. {advice}"
        )

    def _call(self, group: Group, values: dict[str, Any], about: str) -> Any:
        arguments = arguments_of(self._reference, self._signature, kept_fields(group.sample))
        values = copy.deepcopy(values)  # The samples are cached, and the function may change them.
        try:
            with _time_limit(self._seconds):
                found = self._function(
                    *(values[name] for name in arguments.positional),
                    **{name: values[name] for name in arguments.keywords},
                )
                return (
                    _event_loop().run_until_complete(found) if inspect.isawaitable(found) else found
                )
        except _TimedOut:
            advice = f"{about} Limit its work, or raise model.reward_timeout."
            raise self._fault(group, f"took more than {self._seconds:g} s", advice) from None
        except (Exception, SystemExit) as error:
            place = inspect.getinnerframes(error.__traceback__, 0)[-1]  # type: ignore[arg-type]
            what = f"raised {describe(error)} ({place.filename}, line {place.lineno})"
            raise self._fault(group, what, about) from error

    def _number(self, group: Group, value: Any, text: str) -> float:
        if not hasattr(value, "__float__") or not math.isfinite(value):
            advice = f"The completion was {text[:_CHARACTERS_SHOWN]!r}. Return a finite number."
            raise self._fault(group, f"returned {value!r}", advice)
        return float(value)

    def _batch_scores(self, group: Group, fields: dict[str, Any]) -> list[float | None]:
        sample, count = group.sample, len(group.texts)
        prompt: Any = sample["question"]
        completions: list[Any] = group.texts
        about = "It got strings; for TRL's lists of messages, set model.reward_messages: true."
        if self._as_messages or "messages" in sample:
            prompt = sample.get("messages") or [{"role": "user", "content": prompt}]
            completions = [[{"role": "assistant", "content": text}] for text in group.texts]
            about = "It got lists of messages."
        values: dict[str, Any] = {name: [value] * count for name, value in fields.items()}
        values |= {"prompts": [prompt] * count, "completions": completions}
        values |= {"completion_ids": group.tokens, "log_extra": _ignore, "log_metric": _ignore}
        values["trainer_state"] = group.trainer_state
        found = self._call(group, values, about)
        found = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(found, list | tuple) or len(found) != count:
            advice = f"Return a list with one number for each of the {count} completions."
            raise self._fault(group, f"returned {repr(found)[:_CHARACTERS_SHOWN]}", advice)
        # As in TRL, None says that the reward does not apply to this prompt.
        return [
            None if value is None else self._number(group, value, text)
            for value, text in zip(found, group.texts, strict=True)
        ]

    def scores(self, group: Group) -> list[float | None]:
        sample, kept = group.sample, kept_fields(group.sample)
        fields = {name: sample.get(name) for name in ("question", "answer", *kept)}
        if arguments_of(self._reference, self._signature, kept).is_batched:
            return self._batch_scores(group, fields)
        scores: list[float | None] = []
        for text in group.texts:
            values = fields | {"completion": text}
            found = self._call(group, values, f"The completion was {text[:_CHARACTERS_SHOWN]!r}.")
            scores.append(self._number(group, found, text))
        return scores
