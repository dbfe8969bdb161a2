"""The one type of finding, and how a job collects them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, cast

from everyrank.utils import migrations
from everyrank.utils.errors import DataError, EveryrankError
from everyrank.utils.progress import echo

Level = Literal["note", "warning", "error"]
"""A note leaves the verdict green, a warning turns it amber, and an error stops the job."""


class Finding(TypedDict):
    code: str
    level: Level
    message: str
    allowed: bool


@dataclass
class _Collector:
    allow: frozenset[str] = frozenset()
    subject: str = ""
    shown: bool = True
    found: list[Finding] = field(default_factory=list)


# Not a context variable, because the threads of a job have to see its collector too.
_collectors: list[_Collector] = []


@dataclass(frozen=True)
class Code:
    """One kind of finding."""

    name: str
    level: Level
    meaning: str
    """What was found, in a sentence or two for the manual."""
    is_guess: bool = False
    """Sound work can look like this too, so `allow` may overrule it."""
    raises: type[EveryrankError] = DataError

    def finding(self, message: str, allow: Iterable[str] = ()) -> Finding:
        allowed = self.is_guess and self.name in allow
        return Finding(code=self.name, level=self.level, message=message, allowed=allowed)

    def report(self, message: str) -> None:
        """Print a finding and keep it for the job's record. An error raises, unless allowed."""
        collector = _collectors[-1] if _collectors else _Collector()
        finding = self.finding(message, collector.allow)
        if self.level == "error" and not finding["allowed"]:
            way_out = f"\nIf it is as you intend, add  allow: [{self.name}]"
            raise self.raises(message + (way_out if self.is_guess else ""))
        keep([finding])


def as_line(finding: Finding, subject: str = "") -> str:
    level = "allowed" if finding["allowed"] else finding["level"]
    return f"{level}: {subject and subject + ': '}{finding['message']} [{finding['code']}]"


def keep(findings: Iterable[Finding]) -> None:
    """Print and keep findings that were made elsewhere, as in a worker. Repeats count once."""
    collector = _collectors[-1] if _collectors else _Collector()
    for finding in findings:
        if finding not in collector.found:
            collector.found.append(finding)
            if collector.shown:
                echo(as_line(finding, collector.subject))


@contextmanager
def collecting(
    subject: str = "", allow: Iterable[str] = (), shown: bool = True
) -> Iterator[list[Finding]]:
    """Give the list to which the findings inside this block go, ready to be stored as JSON.

    An inner block inherits `allow`, and keeps its findings to itself: `keep` passes them on.
    """
    inherited = _collectors[-1].allow if _collectors else frozenset()
    _collectors.append(_Collector(inherited | frozenset(allow), subject, shown))
    try:
        yield _collectors[-1].found
    finally:
        _collectors.pop()


def collected() -> list[Finding]:
    """Return what the innermost `collecting` block has found so far."""
    return list(_collectors[-1].found) if _collectors else []


def findings_of(record: dict[str, Any]) -> list[Finding]:
    """Return a stored record's findings, of any release."""
    return [*record.get("findings", ()), *cast(list[Finding], migrations.warnings(record))]


def needs_attention(finding: Finding) -> bool:
    """Whether it turns the verdict amber."""
    return finding["level"] != "note" and not finding["allowed"]
