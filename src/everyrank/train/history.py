"""What a run has recorded so far. Checkpoints carry it across restarts."""

from dataclasses import dataclass, field, replace

from everyrank.utils.findings import Finding
from everyrank.utils.storage import Record

LOGGED: tuple[str, ...] = (
    "steps",
    "evaluations",
    "epochs",
    "parity",
    "checks",
    "work",
    "world_sizes",
    "kept",
)
LOGGED += ("restarts",)
"""The lists of a `History`. They only grow, so a checkpoint appends what is new to a log."""


def numbers_of(record: Record) -> Record:
    return {key: value for key, value in record.items() if isinstance(value, int | float)}


@dataclass
class History:
    steps: list[Record] = field(default_factory=list)
    evaluations: list[Record] = field(default_factory=list)
    """Their numbers alone."""
    epochs: list[Record] = field(default_factory=list)
    """The ledger's result on each epoch."""
    parity: list[Record] = field(default_factory=list)
    checks: list[Record] = field(default_factory=list)
    """Check results that are reached once, early in the run."""
    work: list[Record] = field(default_factory=list)
    """Each rank's share of each epoch, in as many pieces as it had checkpoints."""
    world_sizes: list[int] = field(default_factory=list)
    """Of each start that trained."""
    kept: list[Record] = field(default_factory=list)
    """The uses of `everyrank keep` by which the run has resumed."""
    restarts: list[Record] = field(default_factory=list)
    """Each time that the ranks started again by themselves: when, why, and how many."""
    findings: list[Finding] = field(default_factory=list)
    """Those made up to the checkpoint."""
    step: int = 0
    awaits_evaluation: bool = False
    """What follows that step's update has yet to be done. Only a survivor saves such a state."""
    phases: list[Record] = field(default_factory=list)
    """Those of the next step that have made their update."""
    checked_step: int | None = None
    """The last one that passed a cross-check, while such checks are made."""
    cross_checks: int = 0
    last_evaluation: Record | None = None
    """With its lists, such as a confusion matrix."""
    best: Record | None = None
    last_gain: float | None = None
    """The value of `best_by` that early stopping last counted as a gain."""
    evaluations_without_gain: int = 0
    plateau_best: float | None = None
    plateau_evaluations: int = 0
    """Those in a row that have not beaten it."""
    lr_drops: int = 0
    training_s: float = 0.0
    """Time in steps, without evaluation, checkpoints and checks."""

    def snapshot(self) -> "History":
        """Return a copy that stays as it is while the run goes on."""
        return replace(self, **{name: getattr(self, name).copy() for name in (*LOGGED, "phases")})

    def unlogged(self) -> Record:
        return {key: value for key, value in vars(self).items() if key not in LOGGED}

    def all_evaluations(self) -> list[Record]:
        return [*self.evaluations[:-1], self.last_evaluation] if self.last_evaluation else []
