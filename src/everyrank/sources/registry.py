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
    "text": "everyrank.sources.text.settings:Text",
    "webdataset": "everyrank.sources.webdataset.settings:WebDataset",
}
OWN_DATASET = "everyrank.sources.own.settings:OwnDataset"


def kind_named(kind: str) -> type[DatasetKind]:
    if kind in KINDS:
        return load_reference(KINDS[kind])
    if not is_own(kind):
        raise StudyError(f"unknown kind '{kind}'; {suggest(kind, [*KINDS, 'file.py:ClassName'])}")
    return load_reference(kind if derives_from(kind, DatasetKind) else OWN_DATASET)
