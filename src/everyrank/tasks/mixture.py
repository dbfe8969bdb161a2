"""The keys of a mixture, and how many rows it draws from each dataset or class."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import AfterValidator, Discriminator, Tag

from everyrank.core.shares import ShareSchedule, as_fraction
from everyrank.utils.errors import bullets
from everyrank.utils.settings import NonNegative
from everyrank.utils.storage import Record

if TYPE_CHECKING:
    from everyrank.tasks.settings import Experiment

_MOST_LINES = 12


def _with_a_share(shares: dict[str, float]) -> dict[str, float]:
    if not any(map(as_fraction, shares.values())):
        raise ValueError("give a dataset a share above 0, as in {web: 0.7, code: 0.3}")
    return dict(sorted(shares.items()))  # The order in which they are written changes nothing.


Shares = Annotated[dict[str, NonNegative], AfterValidator(_with_a_share)]
NameOrShares = Annotated[
    Annotated[str, Tag("")] | Annotated[Shares, Tag(" ")],
    Discriminator(lambda given: " " if isinstance(given, dict) else ""),
]


def with_later_datasets(given: dict[str, Any]) -> dict[str, Any]:
    """List in `dataset`, with a share of 0, those that only `shares_from_step` names."""
    first, later = given.get("dataset"), given.get("shares_from_step")
    if not (first and later and isinstance(later, dict) and isinstance(first, str | dict)):
        return given
    names = [name for shares in later.values() if isinstance(shares, dict) for name in shares]
    first = first if isinstance(first, dict) else {first: 1}
    return given | {"dataset": dict.fromkeys(names, 0) | first}


def shares_of(dataset: str | Mapping[str, float]) -> Mapping[str, float]:
    return {dataset: 1} if isinstance(dataset, str) else dataset


class Pool(NamedTuple):
    """What a mixture draws from: a dataset, or under `balance` one of its classes."""

    dataset: str
    label: str | None
    rows: int


class MixturePlan:
    def __init__(self, settings: "Experiment", pools: list[Pool]) -> None:
        self._pools, self._batch = pools, settings.global_batch
        classes = Counter(pool.dataset for pool in pools)
        from_step = {1: shares_of(settings.dataset), **settings.shares_from_step}

        def of_pools(shares: Mapping[str, float]) -> list[Fraction]:
            return [as_fraction(shares.get(p.dataset, 0)) / classes[p.dataset] for p in pools]

        self.shares = ShareSchedule(
            {(step - 1) * self._batch: of_pools(shares) for step, shares in from_step.items()}
        )
        used = {name for shares in from_step.values() for name in shares if shares[name]}
        rows = sum(pool.rows for pool in pools if pool.dataset in used)
        self.steps_per_epoch = -(-rows // self._batch)
        """Its last step is filled up, so that a step's rows follow from its number alone."""

    def drawn(self, steps: int) -> list[Record]:
        """Return what the first steps take from each pool."""
        total = steps * self._batch
        return [
            {"dataset": pool.dataset}
            | ({} if pool.label is None else {"class": pool.label})
            | {"rows": rows, "share": rows / total, "epochs": rows / pool.rows}
            for pool, rows in zip(self._pools, self.shares.counts(total), strict=True)
        ]

    def describe(self, steps: int) -> str:
        drawn = sorted(self.drawn(steps), key=lambda pool: -pool["epochs"])
        lines = [
            f"{pool['dataset']}{', class ' + pool['class'] if 'class' in pool else ''}: "
            f"{pool['rows']:,} rows ({pool['share']:.1%}), {pool['epochs']:,.2f} epochs"
            for pool in drawn
        ]
        more = f"and {len(lines) - _MOST_LINES:,} more, with fewer epochs"
        shown = [*lines[:_MOST_LINES], more] if lines[_MOST_LINES:] else lines
        return f"{steps:,} steps draw{bullets(shown)}"
