"""Running jobs."""

from everyrank.utils.findings.base import Code

NOT_SCORED_AGAIN = Code(
    "not_scored_again",
    "warning",
    "A finished run was taken over for new shards with the same samples, and had no checkpoint "
    "from which to write its scores and predictions anew.",
)
