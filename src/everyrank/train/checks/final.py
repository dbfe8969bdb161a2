"""The checks of a finished run: `exactly_once` and `ranks_agree`."""

from collections import defaultdict

from everyrank.core.tensors import checksum
from everyrank.strategies.base import Strategy, Tensors
from everyrank.utils.checks import check_result
from everyrank.utils.storage import Record


def exactly_once(epochs: list[Record], unit: str) -> Record:
    def total(key: str) -> int:
        return sum(epoch[key] for epoch in epochs)

    faults = total("missing") + total("repeated")
    detail = (
        f"{total('used'):,} of {total('expected'):,} {unit} used up to epoch "
        f"{epochs[-1]['epoch']}; {total('missing'):,} missing, {total('repeated'):,} repeated"
    )
    if not faults and (faults := total("misplaced")):
        detail += ", but some were used in place of others"
    for name in epochs[0].get("datasets", ()):
        own = [epoch["datasets"][name] for epoch in epochs]
        used, expected = (sum(found[key] for found in own) for key in ("used", "expected"))
        is_faulty = any(
            found["missing"] or found["repeated"] or found["misplaced"] for found in own
        )
        detail += f"; {name}: {used:,} of {expected:,}{', with faults' * is_faulty}"
    return check_result("exactly_once", faults, 0, detail)


def ranks_agree(strategy: Strategy, buffers: Tensors) -> Record:
    held = {name: (buffer, dict[str, int]()) for name, buffer in buffers.items()}
    mine = {
        (name, str(part)): checksum(tensor)
        for name, (tensor, part) in (held | strategy.local_shards()).items()
    }
    copies = defaultdict(list)
    for of_rank in strategy.ranks.all_gather_object(mine):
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
    return check_result("ranks_agree", len(differing), 0, detail, applies=bool(replicated))
