"""`mlp`: two linear layers that predict a class or a number from a table's row."""

from everyrank.exports import on_first_use

__getattr__ = on_first_use(__name__, {"MlpTask": "everyrank.tasks.mlp.task"})
