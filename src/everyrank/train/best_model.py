"""Decides by `best_by` which weights are the best, and when to stop early."""

import math
from collections.abc import Collection

from everyrank.tasks.settings import Experiment
from everyrank.train.history import History
from everyrank.utils.errors import StudyError, suggest
from everyrank.utils.storage import Record

AVERAGED = "ema_"


class BestModel:
    """All that it remembers is in the history, so a resumed run decides as an unbroken one does."""

    def __init__(self, settings: Experiment, history: History, held_out: Collection[str]) -> None:
        self._settings, self._history = settings, history
        self._default = "validation_loss" if "validation" in held_out else "test_loss"
        self.metric = settings.best_by or self._default
        self.is_asked_for = bool(settings.best_by or settings.early_stopping)

    def refuse_unknown(self, results: Record) -> None:
        scores = [name for name, value in results.items() if isinstance(value, float)]
        if self.metric in results:
            return
        if not scores:
            raise StudyError(
                "best_by and early_stopping need held-out samples. Give the dataset a split, as "
                "in split: {train: 0.8, validation: 0.1, test: 0.1}"
            )
        lacks_split = "validation_" in self.metric and "validation_count" not in results
        advice = "Give the dataset a validation split, or " if lacks_split else ""
        raise StudyError(
            f"best_by: this run has no metric {self.metric}. {advice}{suggest(self.metric, scores)}"
        )

    def _signed(self, value: float | None) -> float:
        return -math.inf if value is None else value * self._settings.best_direction

    def consider(self, step: int, results: Record) -> bool:
        """Note an evaluation's numbers, and return whether its weights are the new best."""
        history, stopping = self._history, self._settings.early_stopping
        score = self._signed(results.get(self.metric))
        if stopping and score > self._signed(history.last_gain) + stopping.min_delta:
            history.last_gain, history.evaluations_without_gain = results[self.metric], 0
        elif stopping:
            history.evaluations_without_gain += 1
        best, name = history.best or {}, self.metric.removeprefix(AVERAGED)
        to_beat = best.get(name, best.get("loss") if name == self._default else None)
        if not (self._settings.keep_best and score > self._signed(to_beat)):
            return False
        scores = {
            key.removeprefix(AVERAGED): value
            for key, value in results.items()
            if key.startswith(AVERAGED) == self.is_by_average and isinstance(value, float)
        }
        loss = {"loss": scores[self._default]} if self._default in scores else {}
        history.best = {"step": step} | loss | scores | {name: results[self.metric]}
        return True

    @property
    def is_by_average(self) -> bool:
        return self.metric.startswith(AVERAGED)

    @property
    def should_stop(self) -> bool:
        stopping = self._settings.early_stopping
        return bool(stopping and self._history.evaluations_without_gain >= stopping.patience)

    def warnings(self) -> list[str]:
        if self.is_asked_for and self._settings.keep_best and self._history.best is None:
            return [f"{self.metric} never had a value, so no weights were kept as the best."]
        if not (self.is_asked_for and self.metric.removeprefix(AVERAGED).startswith("test_")):
            return []
        return [
            f"the best weights are chosen by {self.metric}, which flatters their test scores. "
            "Give the dataset a validation split, and choose by that."
        ]
