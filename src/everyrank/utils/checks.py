"""One row of the `checks` table."""

from everyrank.utils.storage import Record


def check_result(
    check: str, value: float, limit: float, detail: str, applies: bool = True
) -> Record:
    """A check fails unless its value is at most its limit, which NaN never is.

    One that had nothing to compare does not apply, and is not counted among those that passed.
    """
    passed = bool(value <= limit)
    outcome = {"check": check, "passed": passed, "applies": applies or not passed}
    return outcome | {"value": value, "limit": limit, "detail": detail}
