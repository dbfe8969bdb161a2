"""`cnn`: an image classifier."""

from everyrank.utils.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"CnnTask": "everyrank.tasks.cnn.task"})
