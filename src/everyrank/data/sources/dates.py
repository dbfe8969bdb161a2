"""Dates as people write them. Day or month is settled by the whole column, and never guessed."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from everyrank.utils.errors import DataError

T = TypeVar("T")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ALL_DIGITS = re.compile(r"(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})(?!\d),?(.*)")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])|Q([1-4])[-/ ]?(\d{4})", re.IGNORECASE)
_SHORT_YEAR_OR_DAY = re.compile(r"[^\W\d]+\W+\d{1,2}|\d{1,2}\W+[^\W\d]+")
# Such as 31012024 and 12.2023, whose order as numbers is not their order in time.
_YEAR_LAST = re.compile(r"([0-3]?\d[0-3]\d|(0?[1-9]|1[0-2])\.)(19|20)\d\d")
_NO_YEAR = datetime(4, 1, 1)  # A leap year, so that any day fits.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE = re.compile(
    rf"{_QUARTER.pattern}|\d{{4}}[-/][01]\d"
    r"|(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(\d\d){1,2})([T, ]+\d\d?:.*)?"
    r"|(?=.*\d{4}|.*\d\D+\d\d)(\w+,? )?(\d+\w*\.?[- ])?"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?[- ,]+\d.*",
    re.IGNORECASE,
)


def _date(text: str, fields: str) -> datetime:
    """`fields` is the order of day, month and year in a date such as 01/02/03."""
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if match := _QUARTER.fullmatch(text):
        return datetime(int(match[1] or match[4]), 3 * int(match[2] or match[3]) - 2, 1)
    if match := _ALL_DIGITS.fullmatch(text):
        parts = dict(zip(fields, match.groups(), strict=False))
        year = "%Y" if len(parts["y"]) == 4 else "%y"
        day = datetime.strptime("{d} {m} {y}".format(**parts), f"%d %m {year}")
        text = f"{day.date().isoformat()}{match[4]}"
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        found = parser.parse(text, default=_NO_YEAR)
    if (
        found.year < 1000
        or _NUMBER.fullmatch(text.replace(",", ""))
        or _SHORT_YEAR_OR_DAY.fullmatch(text)
    ):
        raise ValueError("it has no clear year")
    return found


def _read_all(texts: list[str], read: Callable[[str], datetime]) -> list[datetime]:
    dates = []
    for text in texts:
        try:
            dates.append(read(text))
        except (ValueError, OverflowError, parser.UnknownTimezoneWarning) as error:
            raise DataError(f"'{text}' is not a date like the others.") from error
    by_zone = {found.tzinfo is None: text for found, text in zip(dates, texts, strict=True)}
    if len(by_zone) > 1:
        raise DataError(
            f"'{by_zone[False]}' has a time zone, and '{by_zone[True]}' has none. Write all alike."
        )
    return dates


def _ranks(values: Sequence[Any]) -> list[int]:
    places = {value: place for place, value in enumerate(sorted(set(values)))}
    return [places[value] for value in values]


def _read_column(
    texts: list[str],
    date_format: str | None,
    measure: Callable[[list[datetime]], T],
    order: str | None = None,
) -> tuple[str, T]:
    """Return an order of day, month and year that fits, and the `measure` on which all agree."""
    if date_format:
        return "", measure(_read_all(texts, lambda text: datetime.strptime(text, date_format)))
    unclear = next(filter(_ALL_DIGITS.fullmatch, texts), None)
    readings, errors = {}, []
    for fields in [order] if order else ("dmy", "mdy", "ymd") if unclear else [""]:
        try:
            readings[fields] = measure(_read_all(texts, partial(_date, fields=fields)))
        except DataError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    first = next(iter(readings.items()))
    if any(reading != first[1] for reading in readings.values()):
        raise DataError(f"dates such as '{unclear}' can be read in more than one way.")
    return first


def looks_like_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text))


def in_days(
    texts: list[str], date_format: str | None, order: str | None
) -> tuple[str, dict[str, float]]:
    """Return the order of their fields, and each one's days since 1970, by default in UTC."""

    def days(dates: list[datetime]) -> dict[str, float]:
        spans = (date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH for date in dates)
        return {text: span / timedelta(1) for text, span in zip(texts, spans, strict=True)}

    return _read_column(texts, date_format, days, order)


def _ranks_of_distinct(texts: list[str], date_format: str | None) -> list[int]:
    if not date_format and all(map(_YEAR_LAST.fullmatch, texts)):
        raise DataError(f"values such as '{texts[0]}' look like dates with the year last.")
    if not date_format and all(map(_NUMBER.fullmatch, texts)):
        return _ranks(list(map(Decimal, texts)))
    return _read_column(texts, date_format, _ranks)[1]


def chronological_ranks(texts: Sequence[str], date_format: str | None) -> NDArray[np.int64]:
    """Number the moments from 0. Two ways of writing one moment get one number."""
    distinct = list(dict.fromkeys(texts))
    try:
        ranks = dict(zip(distinct, _ranks_of_distinct(distinct, date_format), strict=True))
    except DataError as error:
        raise DataError(
            f"split.order_by: {error} Give the format, as in  split: {{date_format: '%d/%m/%Y'}}"
        ) from error
    return np.array([ranks[text] for text in texts], np.int64)
