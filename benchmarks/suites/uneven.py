"""`Steps` beside DDP where one rank is slow, and where sending the gradient dominates."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from suites import Race, Rival, peer

# The rows of a micro-batch, the passes of a rank, and how many times as long the last rank takes.
_CASES = {
    "One short pass a rank": (64, 1, 1),
    "One rank at half speed": (256, 6, 2),
    "One rank at a third of the speed": (256, 6, 3),
}


def races(folder: Path, options: Namespace) -> list[Race]:
    def rate(way: str, case: tuple[int, int, int]) -> float:
        return peer("uneven_ranks", options.device, way, *case, ranks=options.ranks)

    return [
        Race(
            name, "rows/s", partial(rate, "steps", case), [Rival("DDP", partial(rate, "ddp", case))]
        )
        for name, case in _CASES.items()
    ]
