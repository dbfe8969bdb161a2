"""Running jobs."""

from everyrank.utils.findings.base import Code

NOT_SCORED_AGAIN = Code(
    "not_scored_again",
    "warning",
    "A finished run was taken over for new shards with the same samples, and had no checkpoint "
    "from which to write its scores and predictions anew.",
)
DAMAGED_CHECKPOINT = Code(
    "damaged_checkpoint",
    "note",
    "A checkpoint was damaged, so the run resumed from an earlier one.",
)
STEPS_MISSING = Code(
    "steps_missing",
    "warning",
    "A run resumed from a checkpoint without its log, so the tables lack the earlier steps.",
)
CHANGED_AT_RESUME = Code(
    "changed_at_resume",
    "note",
    "A run resumed with other settings, libraries or hardware than its checkpoint had.",
)
STORE_BEHIND = Code(
    "store_behind", "note", "The `checkpoint_store` was slow or down for a time. Training went on."
)
STORE_FAILED = Code(
    "store_failed",
    "warning",
    "The newest checkpoint did not reach the `checkpoint_store`, and is only on the disk.",
    is_guess=True,
)
DIVERGED = Code(
    "diverged",
    "warning",
    "A trial of a `search` ended with a loss that is not finite. Like any warning about a trial "
    "that has not won, it counts as a note.",
)
