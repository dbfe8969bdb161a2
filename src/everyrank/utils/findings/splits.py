"""Splits and leaks."""

from everyrank.utils.findings.base import Code

PASSED_OVER = Code(
    "passed_over", "note", "The source has files that the dataset's kind does not read."
)
SKIPPED = Code(
    "skipped",
    "note",
    "Unreadable files or rows were left out, as `on_bad_file: skip` asks. The `rejected` table "
    "lists them.",
)
UNEVEN_FIELDS = Code("uneven_fields", "note", "Only some samples have a field.")
UNFIT_LABELS = Code(
    "unfit_labels",
    "warning",
    "The classes look wrong: there is only one, one is spelt in two ways, marks a missing label "
    "or lists several others, or a held-out class does not occur in training. It stops a "
    "classifier.",
    is_guess=True,
)
OWN_SPLIT = Code(
    "own_split",
    "note",
    "The source has a split of its own. Samples outside it are trained on, and folds leave its "
    "held-out samples alone.",
)
EMPTY_SPLIT = Code(
    "empty_split", "warning", "There are too few distinct samples for one of the held-out splits."
)
UNEVEN_CLASSES = Code(
    "uneven_classes",
    "note",
    "Large groups, or the source's own split, leave the classes' shares uneven in spite of "
    "`stratify`.",
)
GROUPS_JOINED = Code(
    "groups_joined", "note", "Groups whose names differ only in case or spaces count as one."
)
PUBLISHED_OVERLAP = Code(
    "published_overlap",
    "warning",
    "The source's own split repeats held-out samples in its training part. Those copies were "
    "dropped, so the scores are sound, but may be lower than those of others who trained on them.",
    is_guess=True,
)
COPIES_DROPPED = Code(
    "copies_dropped",
    "note",
    "Copies of held-out samples lay in other groups or at an earlier time, and were dropped.",
)
IN_TRAINING_TOO = Code(
    "in_training_too",
    "warning",
    "Under `keep_duplicates_together: false`, held-out samples equal training samples more often "
    "than chance explains.",
    is_guess=True,
)
UNEVEN_SHARDS = Code(
    "uneven_shards",
    "warning",
    "Existing shards give the ranks different numbers of batches, so plain data-parallel training "
    "on them would hang.",
)
UNCHECKED_SHARDS = Code(
    "unchecked_shards",
    "note",
    "Existing shards have no checksums, so damage from before their first audit may go unnoticed.",
)
