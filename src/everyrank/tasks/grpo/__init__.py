"""`grpo`: reinforcement fine-tuning of a causal language model."""

from everyrank.exports import on_first_use

__getattr__ = on_first_use(__name__, {"GrpoTask": "everyrank.tasks.grpo.task"})
