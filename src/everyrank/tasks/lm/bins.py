"""`pack: true`: several whole chats or prompts in each row."""

from bisect import bisect_left, insort

import numpy as np

from everyrank.core.rows import Positions, Span


def _best_fit_decreasing(lengths: list[int], width: int) -> list[int]:
    """Return each sample's row. The longest goes first, into the fullest row that has room."""
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    row_of, count = [0] * len(lengths), 0
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        place = bisect_left(rooms, lengths[sample])
        if place == len(rooms):
            row, room, count = count, width, count + 1
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[place]
        row_of[sample], room = row, room - lengths[sample]
        if room not in rows_with_room:
            insort(rooms, room)
        rows_with_room.setdefault(room, []).append(row)
    return row_of


class Bins:
    """The number of rows follows from the lengths alone, so it is the same in every epoch.

    The epoch's order decides which of the samples of one length share a row.
    """

    def __init__(self, order: Positions, lengths: Positions, width: int) -> None:
        row_of = np.array(_best_fit_decreasing(lengths.tolist(), width))
        by_row = np.argsort(row_of, kind="stable")
        self._order, self._lengths = order[by_row], lengths[by_row]
        self._bounds = np.append(0, np.bincount(row_of).cumsum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> list[Span]:
        members = range(self._bounds.item(row), self._bounds.item(row + 1))
        return [Span(self._order.item(n), 0, self._lengths.item(n)) for n in members]
