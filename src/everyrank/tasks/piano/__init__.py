"""`piano`: a LLaMA that predicts the next token of a piece, or of an accompaniment."""

from everyrank.utils.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"PianoTask": "everyrank.tasks.piano.task"})
