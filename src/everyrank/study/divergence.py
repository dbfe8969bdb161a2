"""Finds the first step at which the records of two runs part."""

from typing import NamedTuple

from everyrank.utils.storage import Record

NUMBERS = ("loss", "grad_norm", "lr")
_PARTS = ("the batches", "the gradient", "the updated weights")


class Divergence(NamedTuple):
    first: Record
    second: Record
    part: str | None
    """The first part of the fingerprint that differs. The first two releases recorded none."""

    @property
    def step(self) -> int:
        return self.first["step"]

    def __str__(self) -> str:
        return f"step {self.step}" + (f", in {self.part}" if self.part else "")


def paired(first: list[Record], second: list[Record]) -> list[tuple[Record, Record]]:
    """Return the steps that both runs have a record of."""
    by_number = {step["step"]: step for step in first}
    return [(by_number[step["step"]], step) for step in second if step["step"] in by_number]


def first_divergence(first: list[Record], second: list[Record]) -> Divergence | None:
    for pair in paired(first, second):
        if all("fingerprint" in step for step in pair):
            parts = zip(_PARTS, *(step["fingerprint"].split("-") for step in pair), strict=True)
            if part := next((name for name, one, other in parts if one != other), None):
                return Divergence(*pair, part)
        # As text, so that a NaN equals itself.
        if any(len({str(step[key]) for step in pair if key in step}) > 1 for key in NUMBERS):
            return Divergence(*pair, None)
    return None


def summary(first: list[Record], second: list[Record]) -> str:
    found = first_divergence(first, second)
    where = f"they part at {found}" if found else "no step's record differs"
    return f"{where}; `everyrank diff` says more"
