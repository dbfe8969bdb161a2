"""What makes a step independent of the ranks. It needs torch and NumPy, and no study or shards."""

from everyrank.utils.lazy import lazy_exports

_PUBLIC = {
    "BufferChanges": "everyrank.core.buffers",
    "GradientSum": "everyrank.core.gradients",
    "Ledger": "everyrank.core.ledger",
    "StepPlan": "everyrank.core.sampler",
    "Steps": "everyrank.core.steps",
    "permutation": "everyrank.core.order",
    "seed_everything": "everyrank.core.seeding",
}
__all__ = list(_PUBLIC)
__getattr__ = lazy_exports(__name__, _PUBLIC)
