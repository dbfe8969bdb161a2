"""The summary's interval, against SciPy."""

import pytest
from scipy import stats

from everyrank.report.summary import over_seeds


def test_the_interval_over_seeds_matches_scipy():
    values = [0.91, 0.95, 0.94]
    row = over_seeds(values)
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert over_seeds([0.5]) == {"n": 1, "mean": 0.5}
