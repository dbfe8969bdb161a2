"""Messages and progress as whole lines, which read well in logs and beside other jobs."""

import sys
import time

SECONDS_BETWEEN_LINES = 5.0


def echo(message: str) -> None:
    # One write, so that the lines of several ranks do not interleave.
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(f"{message}\n".encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


class Progress:
    """Prints a bar with the rate and the time left, every few seconds and at the end.

    With `only_if_slow`, work that is over before the first line is due prints nothing.
    """

    def __init__(
        self,
        label: str,
        total: int | None,
        unit: str,
        done: int = 0,
        shown: bool = True,
        only_if_slow: bool = False,
    ) -> None:
        self._label, self._total, self._unit, self._shown = label, total, unit, shown
        self._only_if_slow = only_if_slow
        self._done = self._initial = done
        self._started = self._printed = time.monotonic()

    def advance(self, amount: int = 1, note: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        due = now - self._printed >= SECONDS_BETWEEN_LINES or self._done == self._total
        quick = self._only_if_slow and now - self._started < SECONDS_BETWEEN_LINES
        if self._shown and due and not quick:
            from tqdm import tqdm  # Late, because `core` prints too and needs torch alone.

            self._printed = now
            echo(
                tqdm.format_meter(
                    self._done,
                    self._total or 0,
                    now - self._started,
                    prefix=self._label,
                    ascii=True,
                    unit=self._unit,
                    unit_scale=self._unit == "B",
                    postfix=note or None,
                    initial=self._initial,
                )
            )
