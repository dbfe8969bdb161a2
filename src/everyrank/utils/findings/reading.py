"""Reading files."""

from everyrank.utils.findings.base import Code

UNVERSIONED_OBJECTS = Code(
    "unversioned_objects",
    "note",
    "A store gives no checksum or time for some objects, so only a change of size is noticed.",
)
