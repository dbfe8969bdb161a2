"""Words a long list of faults as each cause once, with a count and a few examples."""

from collections import defaultdict
from collections.abc import Iterable

from everyrank.data.sources.base import Rejected

_EXAMPLES = 3
_MOST_CAUSES = 12


def abridged(names: Iterable[object], most: int = _EXAMPLES) -> str:
    listed = list(map(str, names))
    rest = len(listed) - most
    return ", ".join(listed[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def by_cause(rejected: list[Rejected]) -> list[str]:
    groups: dict[str, list[Rejected]] = defaultdict(list)
    for entry in rejected:
        groups[entry.cause or entry.reason].append(entry)
    causes = sorted(groups.values(), key=len, reverse=True)
    lines = []
    for first, *others in causes[:_MOST_CAUSES]:
        line = f"{first.file}: {first.reason}"
        if others:
            examples = "; ".join(entry.file for entry in others[:_EXAMPLES])
            rest = "; ..." if others[_EXAMPLES:] else ""
            line += f" ({len(others) + 1:,} like this: also {examples}{rest})"
        lines.append(line)
    if rare := causes[_MOST_CAUSES:]:
        lines.append(f"and {sum(map(len, rare)):,} more, with {len(rare):,} other causes")
    return lines
