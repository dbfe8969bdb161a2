"""`search`: quasi-random settings. More trials begin with the same ones."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from everyrank.utils.settings import Count, Positive, Settings, Whole
from everyrank.utils.storage import Record
from everyrank.utils.validation import KeyPath, Problems

_DIGITS = 3
_DRAWS_A_TRIAL = 20


class _Range(Settings):
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[Positive, Positive] | None = None
    integer: tuple[int, int] | None = None

    @model_validator(mode="after")
    def _has_one_pair(self) -> Self:
        given = list(filter(None, (self.uniform, self.log_uniform, self.integer)))
        if len(given) != 1 or given[0][0] >= given[0][1]:
            raise ValueError("give a list, or one rising range, as in {log_uniform: [1e-5, 1e-2]}")
        return self

    def at(self, share: float) -> float:
        if self.integer:
            return self.integer[0] + math.floor(share * (self.integer[1] - self.integer[0] + 1))
        low, high = self.uniform or self.log_uniform or (0, 1)
        value = low + share * (high - low) if self.uniform else low * (high / low) ** share
        # Runs are named after their values, so those are short: some digits of the range's width.
        scale = min(abs(value) or high - low, high - low)
        return min(high, max(low, round(value, _DIGITS - 1 - math.floor(math.log10(scale)))))


class _Size(Settings):
    trials: Annotated[Count, Field(le=10_000)]
    seed: Whole = 0


def trials_of(given: Any, at: KeyPath, problems: Problems) -> list[Record]:
    """Return each trial's values by dotted key. A search that is written wrongly is noted."""
    if not (isinstance(given, dict) and given.keys() - _Size.model_fields.keys()):
        problems.add(at, "give trials and ranges, as in {trials: 20, model.hidden: [32, 64]}")
        return []
    size = problems.validate(_Size, {k: v for k, v in given.items() if k in _Size.model_fields}, at)
    choices = {
        key: own if own and isinstance(own, list) else problems.validate(_Range, own, (*at, key))
        for key, own in sorted(given.items())
        if key not in _Size.model_fields
    }
    if size is None or None in choices.values():
        return []
    from scipy.stats import qmc  # Late: it takes half a second.

    def value(own: Any, share: float) -> Any:
        return own[math.floor(share * len(own))] if isinstance(own, list) else own.at(share)

    # Lists alone may have fewer combinations than there are trials.
    trials: dict[str, Record] = {}
    for point in qmc.Halton(len(choices), seed=size.seed).random(_DRAWS_A_TRIAL * size.trials):
        trial = dict(zip(choices, map(value, choices.values(), point.tolist()), strict=True))
        if len(trials) < size.trials:
            trials[repr(trial)] = trial
    return list(trials.values())
