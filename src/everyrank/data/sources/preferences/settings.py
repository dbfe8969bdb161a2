"""The keys of `kind: preferences`."""

from typing import Annotated

from everyrank.data.sources.settings import Bundled, DatasetKind
from everyrank.data.sources.text.settings import CHAT_FIELDS, not_among
from everyrank.utils.settings import Patterns


class Preferences(DatasetKind):
    """`kind: preferences`: records with a better and a worse answer, as strings or messages."""

    implementation = "everyrank.data.sources.preferences.reader:PreferencesReader"
    built_in = {"sum-preferences": Bundled()}

    prompt: str = "prompt"
    """The field with the prompt. Without one, it is what both answers begin with."""
    chosen: str = "chosen"
    """The field with the better answer."""
    rejected: str = "rejected"
    """The field with the worse one."""
    keep: Annotated[Patterns, not_among("prompt", "chosen", "rejected", *CHAT_FIELDS)] = ()
    """Further fields of the records to store in each sample, for tasks."""
