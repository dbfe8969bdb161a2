"""Intervals and paired tests over seeds or folds, and their correction for several comparisons."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scipy.special import stdtr, stdtrit  # Student's t. scipy.stats takes a second to import.

from everyrank.utils.storage import Record

# With two seeds, Student's interval is 25 standard errors wide, and says nothing.
FEWEST_SEEDS = 3
LEVEL = 0.05
_ROUNDING = 1e-12


class Repeat(NamedTuple):
    """What tells apart the runs that are averaged, and pairs those of two variants."""

    seed: int
    fold: int | None = None
    dataset: str | None = None
    """Only if it is swept."""


Values = Mapping[Repeat, float]


class Observations(NamedTuple):
    values: list[float]
    unit: str
    overlap: float
    """Nadeau and Bengio's term for training sets that overlap: test samples per other sample."""

    @classmethod
    def of(cls, values: Values, test_to_train: float) -> "Observations":
        """Seeds on one fold share their data, so they count as one observation: their mean."""
        by_fold = defaultdict(list)
        for repeat, value in values.items():
            by_fold[repeat.fold, repeat.dataset].append(value)
        if len(by_fold) < 2:
            return cls(list(values.values()), "seed", 0)
        unit = "fold" if any(fold for fold, _ in by_fold) else "dataset"
        return cls([sum(own) / len(own) for own in by_fold.values()], unit, test_to_train)

    @property
    def standard_error(self) -> float:
        return statistics.stdev(self.values) * math.sqrt(1 / len(self.values) + self.overlap)

    def interval(self) -> Record:
        mean = statistics.fmean(self.values)
        margin = float(stdtrit(len(self.values) - 1, 1 - LEVEL / 2)) * self.standard_error
        return {"ci_low": mean - margin, "ci_high": mean + margin}


def spread(values: Values, test_to_train: float = 0) -> Record:
    """Return the number of runs, their mean and deviation, and the mean's 95% interval."""
    numbers = list(values.values())
    if not all(map(math.isfinite, numbers)):
        return {"n": len(numbers), "mean": sum(numbers) / len(numbers)}
    row = {"n": len(numbers), "mean": statistics.fmean(numbers)}
    if len(numbers) < 2:
        return row
    return (
        row | {"std": statistics.stdev(numbers)} | Observations.of(values, test_to_train).interval()
    )


def paired(values: Values, baseline: Values, test_to_train: float = 0) -> Record:
    """Compare values by seed and fold. Where no test can be made, `note` says why."""
    differences = {key: values[key] - baseline[key] for key in values if key in baseline}
    if not differences:
        unit = "fold" if any(key.fold for key in (*values, *baseline)) else "seed"
        return {"pairs": 0, "note": f"no finished {unit} in common with the baseline"}
    if not all(map(math.isfinite, differences.values())):
        return {"pairs": len(differences), "note": "a run's value is not finite"}
    found = Observations.of(differences, test_to_train)
    pairs, mean, unit = len(found.values), statistics.fmean(found.values), found.unit
    row = {"pairs": pairs, "paired_by": unit, "difference": mean}
    if pairs < FEWEST_SEEDS:
        return row | {"note": f"too few {unit}s to test: {pairs} of the {FEWEST_SEEDS} needed"}
    size = max(abs(side[key]) for side in (values, baseline) for key in differences)
    if statistics.stdev(found.values) <= _ROUNDING * size:
        return row | {"note": f"the same difference on every {unit}, so there is no spread to test"}
    p_value = 2 * float(stdtr(pairs - 1, -abs(mean) / found.standard_error))
    return row | found.interval() | {"p_uncorrected": p_value}


def holm(p_values: Sequence[float], comparisons: int) -> list[float]:
    """Adjust by Holm's method. Comparisons that have no p-value yet count all the same."""
    adjusted, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = max(floor, min(1.0, (comparisons - rank) * p_values[index]))
        adjusted[index] = floor
    return adjusted
