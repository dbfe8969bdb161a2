"""Decides by `best_by` which weights are the best, when to lower the rate, and when to stop."""

import math

from everyrank.tasks.settings import Experiment
from everyrank.train.history import History
from everyrank.utils.errors import StudyError, suggest
from everyrank.utils.storage import Record

AVERAGED = "ema_"
_DEFAULT = "validation_loss"
_SMALLEST_GAIN = 1e-4


class BestModel:
    """All that it remembers is in the history, so a resumed run decides as an unbroken one does."""

    def __init__(self, settings: Experiment, history: History) -> None:
        self._settings, self._history = settings, history
        self.metric = settings.best_by or _DEFAULT
        self._on_plateau = settings.schedule.name == "plateau"
        self.is_asked_for = bool(settings.best_by or settings.early_stopping or self._on_plateau)

    def refuse_unknown(self, results: Record) -> None:
        if self.metric not in results:
            scores = [k for k, v in results.items() if isinstance(v, float) and "validation_" in k]
            advice = suggest(self.metric, scores) if scores else "It needs a validation split."
            raise StudyError(f"best_by: this run has no metric {self.metric}. {advice}")

    def _signed(self, value: float | None) -> float:
        return -math.inf if value is None else value * self._settings.best_direction

    def _follow_plateau(self, score: float) -> None:
        """As torch's ReduceLROnPlateau does, with its default relative threshold."""
        history, best = self._history, self._history.plateau_best
        if score > (-math.inf if best is None else best + abs(best) * _SMALLEST_GAIN):
            history.plateau_best, history.plateau_evaluations = score, 0
        else:
            history.plateau_evaluations += 1
        if history.plateau_evaluations > self._settings.schedule.patience:
            history.lr_drops, history.plateau_evaluations = history.lr_drops + 1, 0

    def consider(self, step: int, results: Record) -> bool:
        """Note an evaluation's numbers, and return whether its weights are the new best."""
        history, stopping = self._history, self._settings.early_stopping
        score = self._signed(results.get(self.metric))
        if self._on_plateau:
            self._follow_plateau(score)
        if stopping and score > self._signed(history.last_gain) + stopping.min_delta:
            history.last_gain, history.evaluations_without_gain = results[self.metric], 0
        elif stopping:
            history.evaluations_without_gain += 1
        best, name = history.best or {}, self.metric.removeprefix(AVERAGED)
        to_beat = best.get(name, best.get("loss") if name == _DEFAULT else None)
        if not (self._settings.keep_best and score > self._signed(to_beat)):
            return False
        scores = {
            key.removeprefix(AVERAGED): value
            for key, value in results.items()
            if key.startswith(AVERAGED) == self.is_by_average and isinstance(value, float)
        }
        loss = {"loss": scores[_DEFAULT]} if _DEFAULT in scores else {}
        history.best = {"step": step} | loss | scores | {name: results[self.metric]}
        return True

    @property
    def is_by_average(self) -> bool:
        return self.metric.startswith(AVERAGED)

    @property
    def should_stop(self) -> bool:
        stopping = self._settings.early_stopping
        return bool(stopping and self._history.evaluations_without_gain >= stopping.patience)
