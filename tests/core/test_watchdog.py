"""Whom the watchdog blames. tests/test_resume.py has real ranks that get stuck."""

import pytest

from everyrank.core.watchdog import RankState, stuck_ranks


def rank(state, **collectives):
    return RankState(state, "a line", collectives)


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        # On a GPU, a rank that has queued a collective waits at a later line of its own.
        ([rank("busy", all=8), rank("busy", all=7), rank("busy", all=8)], ["rank 1 is stuck at"]),
        ([rank("busy", all=8), rank("backward", all=7)], ["rank 1 is stuck at"]),
        # Rank 1 is behind rank 2, but only because it waits for rank 0 in their pair.
        (
            [rank("busy", all=3, pair=5), rank("busy", all=3, pair=6), rank("busy", all=4)],
            ["rank 0 is stuck at"],
        ),
        ([rank("waiting", all=2), None], ["rank 1 is stuck and"]),
        ([rank("waiting", all=2), rank("waiting", all=2)], ["rank 0 waits at", "rank 1 waits at"]),
    ],
)
def test_only_a_rank_that_others_wait_for_is_called_stuck(ranks, blamed):
    found = stuck_ranks(ranks)
    assert [line[: len(start)] for line, start in zip(found, blamed, strict=True)] == blamed
