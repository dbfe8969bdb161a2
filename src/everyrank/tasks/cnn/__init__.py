"""`cnn`: an image classifier."""

from everyrank.exports import on_first_use

__getattr__ = on_first_use(__name__, {"CnnTask": "everyrank.tasks.cnn.task"})
