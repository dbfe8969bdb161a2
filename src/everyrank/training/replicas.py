"""`ranks_agree`: ranks that hold the same part of a weight or buffer hold the same bits."""

from collections import defaultdict

from everyrank.exact.tensors import checksum
from everyrank.parallel.strategy import Strategy, Tensors
from everyrank.storage import Record
from everyrank.verdicts import verdict


def ranks_agree(strategy: Strategy, buffers: Tensors) -> Record:
    held = {name: (buffer, dict[str, int]()) for name, buffer in buffers.items()}
    mine = {
        (name, str(part)): checksum(tensor)
        for name, (tensor, part) in (held | strategy.local_parts()).items()
    }
    copies = defaultdict(list)
    for of_rank in strategy.ranks.gather(mine):
        for key, found in of_rank.items():
            copies[key].append(found)
    replicated = {name for (name, _), checksums in copies.items() if len(checksums) > 1}
    differing = sorted({name for (name, _), checksums in copies.items() if len(set(checksums)) > 1})
    if differing:
        detail = f"ranks hold different values of {', '.join(differing[:5])}"
    elif replicated:
        detail = f"{len(replicated)} replicated tensors are identical on all their ranks"
    else:
        detail = "no tensor is held by more than one rank, so there is nothing to compare"
    return verdict("ranks_agree", len(differing), 0, detail, applies=bool(replicated))
