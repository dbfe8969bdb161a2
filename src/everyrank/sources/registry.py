"""The table of dataset kinds."""

from everyrank.errors import StudyError, suggest
from everyrank.own_code import derives_from, is_own, load_reference
from everyrank.sources.settings import DatasetKind

KINDS = {
    "images": "everyrank.sources.images.settings:Images",
    "midi": "everyrank.sources.midi.settings:Midi",
    "meshes": "everyrank.sources.meshes.settings:Meshes",
    "table": "everyrank.sources.table.settings:Table",
    "prompts": "everyrank.sources.prompts.settings:Prompts",
}


def kind_named(kind: str) -> type[DatasetKind]:
    if kind in KINDS:
        return load_reference(KINDS[kind])
    if not is_own(kind):
        raise StudyError(f"unknown kind '{kind}'; {suggest(kind, [*KINDS, 'file.py:ClassName'])}")
    if not derives_from(kind, DatasetKind):
        raise StudyError(f"{kind} is not a dataset kind. Derive it from everyrank.DatasetKind")
    return load_reference(kind)
