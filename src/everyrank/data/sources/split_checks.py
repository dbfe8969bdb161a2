"""Whether a split keeps what its settings promise. Sharding asks, and the audit asks again."""

from collections.abc import Sequence

import numpy as np

from everyrank.data.shards.codec import GROUP, ORDER, STRATUM
from everyrank.data.sources import splits
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.dates import chronological_ranks
from everyrank.data.sources.settings import SPLITS
from everyrank.data.sources.split_settings import Split
from everyrank.data.sources.splits import DROPPED, TEST, UNASSIGNED, Assignment, Keys
from everyrank.utils.checks import check_result
from everyrank.utils.storage import Record

SPLIT_CHECKS = ("groups_apart", "in_time_order", "stratified", "tested_once")


def counts_by_split(codes: np.ndarray, chosen: Assignment) -> np.ndarray:
    """Return a row for each split, with the number of its samples that have each code."""
    size = int(codes.max()) + 1
    return np.array([np.bincount(codes[chosen == n], minlength=size) for n in range(len(SPLITS))])


def _groups_apart(groups: Sequence[str], assignments: list[Assignment], split: Split) -> Record:
    _, first, codes = np.unique(splits.groups_of(groups), return_index=True, return_inverse=True)
    is_cut = [(counts_by_split(codes, chosen) > 0).sum(0) > 1 for chosen in assignments]
    cut = [repr(groups[place]) for place in np.sort(first[np.any(is_cut, 0)])]
    detail = f"{len(cut):,} of {len(first):,} groups by '{split.group_by}' are in several splits"
    return check_result("groups_apart", len(cut), 0, detail + f": {abridged(cut)}" * bool(cut))


def _in_time_order(keys: Keys, assignments: list[Assignment], split: Split) -> Record:
    times, moments, early, shown = keys[ORDER], splits.moments_of(keys, split), 0, []
    # Of a group's samples, only the first has the time by which the group was placed.
    is_first = moments == chronological_ranks(times, split.date_format) if split.group_by else None
    for chosen in assignments:
        latest, spans = -1, []
        for number, name in enumerate(SPLITS):
            own = np.flatnonzero(chosen == number)
            early += int((moments[own] <= latest).sum())
            latest = moments[own].max(initial=latest)
            if len(own := own if is_first is None else own[is_first[own]]):
                first, last = own[moments[own].argmin()], own[moments[own].argmax()]
                spans.append(f"{name} {times[first]} to {times[last]}")
        shown.append("; ".join(spans))
    of = " of each group's first sample" * bool(split.group_by)
    detail = f"by '{split.order_by}'{of}{', in fold 1' * bool(split.folds)}: {shown[0]}"
    detail += f"; {early:,} samples are not later than all of an earlier split" * bool(early)
    return check_result("in_time_order", early, 0, detail)


def _stratified(strata: Sequence[str], assignments: list[Assignment], largest: int) -> Record:
    """Whole units are placed, so each part may be off by about the largest of them."""
    codes = splits.numbered(splits.hashed(strata))
    overall, gap = np.bincount(codes) / len(codes), 0.0
    for chosen in assignments:
        counts = counts_by_split(codes, chosen)
        gap = max(gap, float(np.abs(counts - counts.sum(1, keepdims=True) * overall).max()))
    detail = (
        f"in no split is one of the {len(overall):,} classes over {gap:.1f} samples off its share"
    )
    # A split's size is off by up to one unit for each class, and that moves each class's share.
    return check_result("stratified", gap, largest * (3 + len(overall) * overall.max()), detail)


def tested_once(assignments: list[Assignment], split: Split, dropped: int) -> Record:
    """`dropped` is how often the record says that a fold leaves a sample out."""
    folds = np.array(assignments)
    tests, is_dropped = (folds == TEST).sum(0), folds == DROPPED
    # By time, what the first fold does not test or leave for later is never tested.
    is_due = (folds[0] >= TEST) | (tests > 0) if split.order_by else 1
    wrong = int(((tests != is_due) | (folds == UNASSIGNED).any(0)).sum())
    wrong += abs(int(is_dropped.sum()) - dropped) * (not wrong)
    detail = (
        f"{wrong:,} of {folds.shape[1]:,} samples are missing from one of the {len(folds)} folds, "
        "or not tested in exactly one"
        + " (the earliest are only trained on)"
        * bool(split.order_by)
    )
    return check_result("tested_once", wrong, 0, detail)


def check_split(
    split: Split, keys: Keys, assignments: list[Assignment], largest_unit: int | None = None
) -> list[Record]:
    """`largest_unit` is the most samples that had to stay together, if they were stratified."""
    checks = []
    if split.group_by:
        checks.append(_groups_apart(keys[GROUP], assignments, split))
    if split.order_by:
        checks.append(_in_time_order(keys, assignments, split))
    if largest_unit:
        checks.append(_stratified(keys[STRATUM], assignments, largest_unit))
    return checks
