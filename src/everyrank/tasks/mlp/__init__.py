"""`mlp`: two linear layers that classify the rows of a table."""

from everyrank.exports import on_first_use

__getattr__ = on_first_use(__name__, {"MlpTask": "everyrank.tasks.mlp.task"})
