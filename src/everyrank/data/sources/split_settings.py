"""A dataset's `split`."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from everyrank.utils.settings import Settings, Share, Whole

_OR_A_NUMBER: dict[str, Any] = {"type": ["string", "integer"]}


class Split(Settings):
    """Shares of the samples. What a source holds out by itself stays as it is."""

    train: Share | None = None
    """The share for training; by default what the others leave."""
    validation: Share = 0.0
    """The share to choose by; beside the source's own test split, a share of its training part."""
    test: Share | None = None
    """The held-out share; by default what the others leave, or 0.2 without `train`."""
    seed: Whole = 0
    """Decides which samples fall where."""
    keep_duplicates_together: bool | None = None
    """Whether equal samples are copies; by default yes, unless chance explains their number."""
    group_by: Annotated[str, Field(min_length=1, json_schema_extra=_OR_A_NUMBER)] | None = None
    """Keep each group in one split: a column, a field, `file`, `folder`, or a folder level."""
    order_by: Annotated[str, Field(min_length=1, json_schema_extra=_OR_A_NUMBER)] | None = None
    """Hold out the latest samples or groups, by this column or field of dates or numbers."""
    date_format: str | None = None
    """How `order_by`'s dates are written, such as `%d/%m/%Y`, if they can be read in two ways."""
    stratify: bool = False
    """Give each split the same share of every class."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Cross-validate: one run for each fold. `validation` is then a share of its training part."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns or fields that the split reads."""
        return tuple(name for name in (self.group_by, self.order_by) if name)

    @property
    def shares(self) -> dict[str, float]:
        if self.folds:
            rest = 1 - 1 / self.folds
            held_out = {"validation": rest * self.validation, "test": 1 / self.folds}
            return {"train": rest * (1 - self.validation), **held_out}
        train, test = self.train, self.test
        if test is None:
            test = 0.2 if train is None else max(0.0, round(1 - train - self.validation, 12))
        if train is None:
            train = round(1 - test - self.validation, 12)
        return {"train": train, "validation": self.validation, "test": test}

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.folds and (self.train, self.test) != (None, None):
            raise ValueError("folds decides the shares of train and test; remove them")
        if self.date_format and not self.order_by:
            raise ValueError("date_format goes with order_by; remove it")
        if self.order_by and self.stratify:
            raise ValueError("order_by leaves no choice of classes; remove it, or stratify")
        return self

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        total = sum(self.shares.values())
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise ValueError(f"the shares add up to {total:g}; make them add up to 1")
        if self.shares["train"] <= 0:
            raise ValueError("nothing is left to train on; give train a share above 0")
        return self
