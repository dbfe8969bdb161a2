"""The keys and the built-in sources of `kind: prompts`."""

from typing import Annotated

from pydantic import Field

from everyrank.data.sources.settings import GITHUB, Bundled, DatasetKind, Download
from everyrank.data.sources.text.settings import CHAT_FIELDS, not_among
from everyrank.utils.settings import Patterns

_BUILT_IN: dict[str, Bundled | Download] = {
    "sums": Bundled(),
    "gsm8k": Download(
        "MIT; Karl Cobbe and colleagues at OpenAI",
        (
            f"{GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
            "/grade_school_math/data/",
        ),
        {
            "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
            "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
        },
    ),
}


class Prompts(DatasetKind):
    """`kind: prompts`: records of questions and maybe their answers."""

    implementation = "everyrank.data.sources.prompts.reader:PromptsReader"
    built_in = _BUILT_IN

    question: str | Annotated[tuple[str, ...], Field(min_length=1)] = "question"
    """The field that holds the question, a list of fields to join, or text with `{{field}}`."""
    answer: str | None = "answer"
    """The field that holds the reference answer. If no record has `answer`, there is none."""
    keep: Annotated[Patterns, not_among("question", "answer", *CHAT_FIELDS)] = ()
    """Further fields of the records to store in each sample, for tasks and rewards."""
