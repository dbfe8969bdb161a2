"""What a job has found about its data or its run. The codes are in a module for each subject."""

from typing import Annotated

from pydantic import AfterValidator

from everyrank.utils.errors import suggest
from everyrank.utils.findings import reading, running, splits, training
from everyrank.utils.findings.base import (
    Code,
    Finding,
    as_line,
    collected,
    collecting,
    findings_of,
    keep,
    needs_attention,
)

__all__ = [
    "CODES",
    "SUBJECTS",
    "Allow",
    "Code",
    "Finding",
    "as_line",
    "check_allowed",
    "collected",
    "collecting",
    "findings_of",
    "keep",
    "needs_attention",
]

SUBJECTS = {
    module: [code for code in vars(module).values() if isinstance(code, Code)]
    for module in (reading, splits, training, running)
}
CODES = {code.name: code for codes in SUBJECTS.values() for code in codes}


def check_allowed(name: str) -> str:
    """Validate one entry of `allow`."""
    guesses = [code.name for code in CODES.values() if code.is_guess]
    if name in CODES and name not in guesses:
        raise ValueError(f"the finding '{name}' is no guess, so it cannot be allowed")
    if name not in CODES:
        raise ValueError(f"no finding has the code '{name}'; {suggest(name, guesses)}")
    return name


Allow = tuple[Annotated[str, AfterValidator(check_allowed)], ...]
"""The type of the key `allow`."""
