"""`mlp`: two linear layers that predict a class or a number from a table's row."""

from everyrank.utils.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"MlpTask": "everyrank.tasks.mlp.task"})
