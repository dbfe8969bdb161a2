"""`grpo`: reinforcement fine-tuning of a causal language model."""

from everyrank.utils.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"GrpoTask": "everyrank.tasks.grpo.task"})
