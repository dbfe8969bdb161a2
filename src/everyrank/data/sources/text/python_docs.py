"""`python-docs`: the language reference that comes with Python, for its `help()`."""

from collections.abc import Iterator
from pydoc_data.topics import topics


def documents() -> Iterator[tuple[str, str]]:
    """Yield each topic's name and text.

    Long topics repeat short ones. A paragraph counts only once, so that none is in two splits.
    """
    seen: set[str] = set()
    for name in sorted(topics, key=lambda name: (len(topics[name]), name)):
        new = []
        for paragraph in topics[name].split("\n\n"):
            words = " ".join(paragraph.strip('\n*=-~"').split())
            if words and words not in seen:
                seen.add(words)
                new.append(paragraph.strip("\n"))
        if new:
            yield name, "\n\n".join(new)
