"""`ranks_agree`: ranks that hold the same part of a weight or buffer hold the same bits."""

import hashlib
from collections import defaultdict

import torch

from everyrank.checks.verdict import verdict
from everyrank.parallel.strategy import Strategy
from everyrank.storage import Record


def _checksum(tensor: torch.Tensor) -> str:
    content = tensor.cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(content.numpy().data).hexdigest()


def ranks_agree(strategy: Strategy) -> Record:
    mine = {
        (name, str(part)): _checksum(tensor)
        for name, (tensor, part) in strategy.local_parts().items()
    }
    copies = defaultdict(list)
    for of_rank in strategy.ranks.gather(mine):
        for key, checksum in of_rank.items():
            copies[key].append(checksum)
    replicated = {name for (name, _), checksums in copies.items() if len(checksums) > 1}
    differing = sorted({name for (name, _), checksums in copies.items() if len(set(checksums)) > 1})
    if differing:
        detail = f"ranks hold different values of {', '.join(differing[:5])}"
    elif replicated:
        detail = f"{len(replicated)} replicated tensors are identical on all their ranks"
    else:
        detail = "no tensor is held by more than one rank, so there is nothing to compare"
    return verdict("ranks_agree", len(differing), 0, detail)
