"""Gives stored weights the names that a model has for them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from everyrank.utils.errors import StudyError

_WRAPPERS = ("module", "_orig_mod")


def _unwrapped(name: str, known: Mapping[str, Tensor]) -> str:
    if name in known:
        return name
    bare = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    while bare not in known and bare.startswith("model."):
        bare = bare.removeprefix("model.")
    return bare if bare in known else name


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    parts = name.split(".")
    for place in range(len(parts)):
        yield "".join(f"{part}." for part in parts[:place]), ".".join(parts[place:])


def _prefixes(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """Return the prefix to take off and the one to put on, if that makes most weights fit."""
    by_ending = defaultdict(list)
    for name, tensor in own.items():
        for prefix, ending in _cuts(name):
            by_ending[ending, tensor.shape].append(prefix)
    votes = Counter[tuple[str, str]]()
    for name, tensor in stored.items():
        for old, ending in _cuts(name):
            for new in by_ending.get((ending, tensor.shape), ()):
                # Any two layers have a `weight`, so that alone does not make them the same layer.
                if "." in ending or not (old and new):
                    votes[old, new] += 1
    most = max(votes.values(), default=0)
    if 2 * most <= min(len(stored), len(own)):
        return None
    best = [pair for pair, count in votes.items() if count == most]
    old, new = min(best, key=lambda pair: len(pair[0] + pair[1]))
    # (a.b., c.b.) says the same as (a., c.). Any other is a second way to load the file.
    others = [(o, n) for o, n in best if o.removeprefix(old) != n.removeprefix(new)]
    if others:
        raise StudyError(
            f"its weights fit the model in two ways: '{old}*' as '{new}*', and '{others[0][0]}*' "
            f"as '{others[0][1]}*'. Save the ones that you mean under the model's own names."
        )
    return old, new


def with_own_names(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take off the prefixes of DDP and `torch.compile`. If nothing fits then, look for others."""
    named = {_unwrapped(name, own): tensor for name, tensor in stored.items()}
    if any(name in own and own[name].shape == tensor.shape for name, tensor in named.items()):
        return named
    if (found := _prefixes(stored, own)) is None:
        return named
    old, new = found
    return {
        new + name.removeprefix(old) if name.startswith(old) else name: tensor
        for name, tensor in stored.items()
    }
