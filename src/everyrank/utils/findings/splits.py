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
    "or lists several others, or a held-out class does not occur in training.",
    is_guess=True,
)
SPLIT = Code("split", "warning", "The split is not what its settings ask for.")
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
