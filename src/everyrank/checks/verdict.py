"""One row of the `checks` table."""

from everyrank.storage import Record


def verdict(check: str, value: float, limit: float, detail: str) -> Record:
    """A check passes when its value is at most its limit, which NaN never is."""
    passed = bool(value <= limit)
    return {"check": check, "passed": passed, "value": value, "limit": limit, "detail": detail}
