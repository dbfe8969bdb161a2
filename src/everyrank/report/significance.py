"""The paired test between two variants, and its correction for several comparisons."""

import math
import statistics
from collections.abc import Sequence

from scipy import stats

from everyrank.utils.storage import Record

# With two seeds, Student's interval is 25 standard errors wide, and says nothing.
FEWEST_SEEDS = 3
LEVEL = 0.05
_ROUNDING = 1e-12


def paired(values: dict[int, float], baseline: dict[int, float]) -> Record:
    """Compare values by seed. Where no test can be made, `note` says why."""
    seeds = [seed for seed in values if seed in baseline]
    if not seeds:
        return {"pairs": 0, "note": "no finished seed in common with the baseline"}
    ours, theirs = [values[seed] for seed in seeds], [baseline[seed] for seed in seeds]
    differences = [one - other for one, other in zip(ours, theirs, strict=True)]
    if not all(map(math.isfinite, differences)):
        return {"pairs": len(seeds), "note": "a seed's value is not finite"}
    row = {"pairs": len(seeds), "difference": statistics.fmean(differences)}
    if len(seeds) < FEWEST_SEEDS:
        return row | {"note": f"too few seeds to test: {len(seeds)} of the {FEWEST_SEEDS} needed"}
    if statistics.stdev(differences) <= _ROUNDING * max(map(abs, ours + theirs)):
        return row | {"note": "the same difference on every seed, so there is no spread to test"}
    test = stats.ttest_rel(ours, theirs)
    low, high = map(float, test.confidence_interval(1 - LEVEL))
    return row | {"ci_low": low, "ci_high": high, "p_uncorrected": float(test.pvalue)}


def holm(p_values: Sequence[float], comparisons: int) -> list[float]:
    """Adjust by Holm's method. Comparisons that have no p-value yet count all the same."""
    adjusted, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = max(floor, min(1.0, (comparisons - rank) * p_values[index]))
        adjusted[index] = floor
    return adjusted
