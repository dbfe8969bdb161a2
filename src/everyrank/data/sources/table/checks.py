"""Refuses labels that are no classes, and features that give the answer away."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from everyrank.data.sources.table import numbers
from everyrank.data.sources.table.columns import Columns, as_setting
from everyrank.data.sources.table.parsed import ParsedTable
from everyrank.data.sources.table.settings import Table
from everyrank.utils.errors import DataError
from everyrank.utils.findings.reading import ID_COLUMN, LABEL_COPY, REPEATED_ID

MOST_CLASSES = 1000
_FEW_VALUES, _MOST_SCATTERED_CLASSES = 10, 20
_FEWEST_ROWS, _FEWEST_IN_A_CLASS, _MOST_ROWS, _MOST_CELLS = 20, 5, 20_000, 1 << 22
_BEYOND_CHANCE = 12  # n random numbers of a span all differ with the chance exp(-n * n / 2 / span).
_ID = re.compile(
    r"(?i:(^|.*[\W_])(id|uid|uuid|guid)|id[\W_].*|index|idx|key|row|no\.?|nr\.?|#|unnamed: 0"
    r"|(user|customer|patient|passenger|row|record|sample|order|subject)[ _]?(id|no|nr|number))"
    r"|.*[a-z]I[dD]"
)
# These can name other things too, as PID does a voter's party, so all values have to differ.
_SHORT_ID = re.compile(r"(?i:(p|s|pt|pat|subj|case|cust|emp)_?id_?(num|no|nr)?|id(num|no|nr))")
_YEAR = re.compile(r"(?i:(.*[\W_])?(year|yr))|.*[a-z]Year")


def _look_like_measurements(labels: Counter[str]) -> bool:
    marks = [numbers.marks_that_fit(label) for label in labels]
    if 10 * sum(map(bool, marks)) < 9 * len(labels) or len(labels) <= 2:
        return False
    values = [
        numbers.feature(label, m[0]) or 0 for label, m in zip(labels, marks, strict=True) if m
    ]
    rarely_repeat = labels.total() < 2 * len(labels)
    if not all(float(value).is_integer() for value in values):
        return rarely_repeat or len(labels) > _FEW_VALUES
    is_numbering = min(values) in (0, 1) and max(values) - min(values) == len(values) - 1
    scattered = len(labels) > _MOST_SCATTERED_CLASSES and not is_numbering
    return scattered or (rarely_repeat and len(labels) > _FEW_VALUES)


def check_classes(labels: Counter[str], dataset: Table) -> None:
    found = f"{dataset.source}: the column '{dataset.label}' has {len(labels):,} different values"
    if dataset.label_type is None and _look_like_measurements(labels):
        raise DataError(
            f"{found} in {labels.total():,} rows, which look like measurements. Add  label_type: "
            "number  for regression, or  label_type: class  if each value is a class."
        )
    if len(labels) > MOST_CLASSES:
        raise DataError(
            f"{found}, and a label names one of at most {MOST_CLASSES} classes. "
            "Choose another with label:"
        )


def _some_rows(
    table: ParsedTable, files: Collection[str], columns: Columns
) -> dict[str, np.ndarray]:
    """Return rows from all over these files, by column. Names are numbered, and gaps are NaN."""
    names = [*columns.numbers, *columns.categories, columns.label]
    most = np.clip(_MOST_CELLS // len(names), 10 * _FEWEST_ROWS, _MOST_ROWS)
    share, dice = most / sum(table.rows[name] for name in files), np.random.default_rng(0)
    codes, parts = {"": np.nan}, []
    for block in table.blocks(files):
        places = (good := block.good)[dice.random(len(good)) < share]
        named = (block.names[name] for name in names if name in block.names)
        coded = [[codes.setdefault(own[place], len(codes)) for place in places] for own in named]
        targets = [] if block.targets is None else [block.targets[places]]
        parts.append(np.column_stack([block.numbers[places], *coded, *targets]))
    return dict(zip(names, np.concatenate(parts).T, strict=True))


def _is_copy(values: np.ndarray, labels: np.ndarray, are_classes: bool) -> bool:
    """One value for each class; or the number, also rounded, in another unit or as a logarithm."""
    x, y = values[present := ~np.isnan(values)], labels[present]
    if len(x) < max(_FEWEST_ROWS, len(values) / 2) or np.ptp(x) == 0 or np.ptp(y) == 0:
        return False
    if are_classes:
        counts = np.sort(np.unique(y, return_counts=True)[1])
        is_one_to_one = len(np.unique(x)) == len(counts) == len(np.unique(x + 1j * y))
        return bool(is_one_to_one and counts[-2] >= _FEWEST_IN_A_CLASS)
    is_rounded = any(
        np.allclose(x, x.round(digits), rtol=1e-6) and abs(x - y).max() < 0.501 * 0.1**digits
        for digits in range(4)
    )
    closest = 1e-2 if is_rounded else 1e-6  # A day's opening price follows its close to 1e-4.
    with np.errstate(all="ignore"):
        pairs = [(x, y), *((f(a), b) for f in (np.log, np.log1p) for a, b in ((x, y), (y, x)))]
        return any(abs(np.corrcoef(*pair)[0, 1]) > 1 - closest for pair in pairs)


def _class_marked(values: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the one class whose rows are just those with a flag, or with a cell that is filled."""
    marks = gaps if (gaps := np.isnan(values)).any() else values == values[0]
    if not (gaps.any() or len(np.unique(values)) == 2):
        return None
    if min(marks.sum(), (~marks).sum()) < _FEWEST_IN_A_CLASS:
        return None
    for side in (marks, ~marks):
        label = labels[side][0]
        if np.array_equal(side, labels == label):
            return label
    return None


def _dummies(some: dict[str, np.ndarray], features: list[str], labels: np.ndarray) -> list[str]:
    """Flags that give away every class. One alone may be a fair sign, as milk is of mammals."""
    if len(labels) < _FEWEST_ROWS:
        return []
    found = {name: _class_marked(some[name], labels) for name in features}
    marked = {name: label for name, label in found.items() if label is not None}
    return list(marked) if len(set(marked.values())) + 1 >= len(np.unique(labels)) else []


def check_features(
    table: ParsedTable, files: Collection[str], columns: Columns, dataset: Table
) -> None:
    """Go by the training `files` alone. A table's only feature is what the user means."""
    features = [*columns.numbers, *columns.categories]
    if len(features) < 2 or not files:
        return
    largest = max(files, key=table.rows.__getitem__)  # Each file may count its rows anew.
    some, ids = _some_rows(table, [largest], columns), []
    row_of = np.unique(np.nan_to_num(list(some.values())), axis=1, return_inverse=True)[1]
    for name in features:
        values = some[name][~np.isnan(some[name])]
        if len(values) < _FEWEST_ROWS or name in columns.dates or (values % 1).any():
            continue
        distinct, is_number = len(np.unique(values)), name in columns.numbers
        written = columns.table.as_written[name]
        is_named = _ID.fullmatch(written)
        span, rows = np.ptp(values) + 1, len(np.unique(row_of[~np.isnan(some[name])]))
        in_file = table.rows[largest] * rows / len(values)
        # Rows that were numbered before they were split leave gaps, and chance still none alike.
        most = 1.5 * (table.rows.total() if rows**2 > _BEYOND_CHANCE * span else in_file)
        # A part of a numbered table, such as some states' counties, counts in stretches.
        in_stretches = 2 * (np.diff(np.unique(values)) == 1).sum() > distinct
        counts_rows = 0.9 * in_file <= span < most or in_stretches
        may_be_id = _SHORT_ID.fullmatch(written) or (counts_rows and not _YEAR.fullmatch(written))
        numbers_rows = is_number and distinct == rows and may_be_id
        if (is_named or numbers_rows) and 2 * distinct > len(values):
            ids.append(name)
        elif is_named and is_number and distinct > 2:
            REPEATED_ID.report(
                f"the column '{name}' is named as an id, and is read as a quantity. List it under "
                f"categories: or ignore:, or keep the rows of one id together with  "
                f"split: {{group_by: {name}}}"
            )
    some = some if len(files) == 1 else _some_rows(table, files, columns)
    are_classes = dataset.label_type != "number"
    labels = some[columns.label]
    dummies = _dummies(some, features, labels) if are_classes else []
    copies = [
        name
        for name in features
        if name not in ids and (name in dummies or _is_copy(some[name], labels, are_classes))
    ]
    ignore = f"Add  ignore: {as_setting([*dataset.ignore, *ids, *copies])}"
    for code, names, fault in (
        (LABEL_COPY, copies, f"is the label '{dataset.label}' under another name"),
        (ID_COLUMN, ids, "is an id, which tells rows apart and may follow the order of the labels"),
    ):
        for name in names:
            code.report(f"{dataset.source}: the column '{name}' {fault}. {ignore}")
