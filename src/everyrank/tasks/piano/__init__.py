"""`piano`: a LLaMA that predicts the next token of a piece."""

from everyrank.exports import on_first_use

__getattr__ = on_first_use(__name__, {"PianoTask": "everyrank.tasks.piano.task"})
