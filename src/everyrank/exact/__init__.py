"""What makes a step independent of the ranks. It needs torch and NumPy, and no study or shards."""

from everyrank.exports import on_first_use

_PUBLIC = {
    "BufferChanges": "everyrank.exact.buffers",
    "GradientSum": "everyrank.exact.gradients",
    "Ledger": "everyrank.exact.ledger",
    "StepPlan": "everyrank.exact.plan",
    "Steps": "everyrank.exact.steps",
    "permutation": "everyrank.exact.order",
    "seed_everything": "everyrank.exact.seeding",
}
__all__ = list(_PUBLIC)
__getattr__ = on_first_use(__name__, _PUBLIC)
