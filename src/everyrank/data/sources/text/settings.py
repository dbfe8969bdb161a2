"""The keys of `kind: text`."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from everyrank.data.sources.settings import Bundled, DatasetKind
from everyrank.utils.settings import Patterns

CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs")


def not_among(*own_fields: str) -> AfterValidator:
    """For `keep`: a further field must not take the place of one that the reader fills."""

    def check(names: tuple[str, ...]) -> tuple[str, ...]:
        if taken := [name for name in names if name in own_fields or name.startswith("__")]:
            raise ValueError(f"a sample has its own '{taken[0]}'; remove it, or rename the field")
        return names

    return AfterValidator(check)


class Text(DatasetKind):
    """`kind: text`: text files, or records with a text field or chats."""

    implementation = "everyrank.data.sources.text.reader:TextReader"
    built_in = {"python-docs": Bundled()}

    field: str | None = None
    """By default `text`, `messages`, `conversations`, or `prompt` with `completion`."""
    keep: Annotated[Patterns, not_among("text", "loss_from", "question", *CHAT_FIELDS)] = ()
    """Further fields of the records to store in each sample, for tasks."""
    extensions: tuple[str, ...] | None = None
    """Read only these extensions (`''` for none), as plain text; by default txt, text, md, rst."""
    sample_per: Literal["file", "paragraph", "line"] = "file"
    """What makes one sample of plain text. Blank lines separate paragraphs."""

    @property
    def is_read_in_parts(self) -> bool:
        has_own_reader = self.implementation != Text.implementation
        return not has_own_reader and not isinstance(self.origin, Bundled)
