"""The table of dataset kinds."""

from everyrank.data.sources.settings import DatasetKind
from everyrank.utils.errors import StudyError, suggest
from everyrank.utils.import_graph import settings_class
from everyrank.utils.user_code import is_user_code, load_reference

KINDS = {
    "images": "everyrank.data.sources.images.settings:Images",
    "midi": "everyrank.data.sources.midi.settings:Midi",
    "piano_roll": "everyrank.data.sources.piano_roll.settings:PianoRoll",
    "meshes": "everyrank.data.sources.meshes.settings:Meshes",
    "table": "everyrank.data.sources.table.settings:Table",
    "prompts": "everyrank.data.sources.prompts.settings:Prompts",
    "preferences": "everyrank.data.sources.preferences.settings:Preferences",
    "text": "everyrank.data.sources.text.settings:Text",
    "webdataset": "everyrank.data.sources.webdataset.settings:WebDataset",
}
CUSTOM_DATASET = "everyrank.data.sources.custom.settings:CustomDataset"


def kind_named(kind: str) -> type[DatasetKind]:
    if kind in KINDS:
        return load_reference(KINDS[kind])
    if not is_user_code(kind):
        raise StudyError(f"unknown kind '{kind}'; {suggest(kind, [*KINDS, 'file.py:ClassName'])}")
    return settings_class(kind, DatasetKind) or load_reference(CUSTOM_DATASET)
