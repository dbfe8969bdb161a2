"""The keys of `kind: text`."""

from typing import Literal

from everyrank.data.sources.settings import Bundled, DatasetKind


class Text(DatasetKind):
    """`kind: text`: text files, or JSON Lines or Parquet with a text field or chat messages."""

    implementation = "everyrank.data.sources.text.reader:TextReader"
    built_in = {"python-docs": Bundled()}

    field: str | None = None
    """Of JSON Lines or Parquet; by default `text`, `messages` or `conversations`."""
    extensions: tuple[str, ...] | None = None
    """Read the files with these extensions as plain text; by default txt, text, md and rst."""
    sample_per: Literal["file", "paragraph", "line"] = "file"
    """What makes one sample of plain text. Blank lines separate paragraphs."""
