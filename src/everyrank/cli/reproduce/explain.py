"""Says how far a second run came from the recorded one, and what may have caused it."""

from everyrank.tasks.strategies import STRATEGIES
from everyrank.utils.errors import bullets
from everyrank.utils.storage import Record, differences

_COMPARED = ("loss", "grad_norm", "lr")
_SPLITS = ("train_", "validation_", "test_")
_HARDWARE = ("processor", "instructions", "gpu")
_NO_CAUSE = ("world_size", "git_commit")
# How much of a step's loss or gradient norm rounding can explain, as in the parity check.
_ROUNDING = {"fp32": 1e-3, "bf16": 5e-2}

StepPairs = list[tuple[Record, Record]]


def paired(then: list[Record], now: list[Record]) -> StepPairs:
    """Return the steps that both runs have a record of."""
    recorded = {step["step"]: step for step in then}
    return [(recorded[step["step"]], step) for step in now if step["step"] in recorded]


def _gap(then: float, now: float) -> float:
    return 0.0 if then == now else abs(now - then) / max(abs(then), abs(now))


def _first_to_differ(steps: StepPairs) -> tuple[Record, Record] | None:
    for then, now in steps:
        if any(then[key] != now[key] for key in _COMPARED):
            return then, now
    return None


def closeness_of_steps(steps: StepPairs) -> str:
    first = _first_to_differ(steps)
    if first is None:
        return f"No step's loss or gradient norm differs, of the {len(steps)} that both runs have."
    changed = differences(*({key: step[key] for key in _COMPARED} for step in first))
    gaps = {then["step"]: _gap(then["loss"], now["loss"]) for then, now in steps}
    widest, last = max(gaps, key=gaps.__getitem__), max(gaps)
    return (
        f"The first step that differs is step {first[0]['step']}:{bullets(changed)}\n"
        f"The losses' relative difference is at most {gaps[widest]:.1e}, at step {widest}, and "
        f"ends at {gaps[last]:.1e}, at step {last}."
    )


def closeness_of_metrics(then: Record, now: Record) -> str:
    lines = [
        f"{name}: {value:.6g} then, {now[name]:.6g} now ({now[name] - value:+.1e})"
        for name, value in then.items()
        if name.startswith(_SPLITS) and isinstance(value, float) and name in now
    ]
    return f"The final metrics:{bullets(lines)}"


def _circumstances(record: Record) -> Record:
    """A checkpoint's record has all of these but the world size."""
    keys = ("world_size", "data_fingerprint", "source_digest", "starting_point")
    return record["environment"] | {key: record.get(key) for key in keys} | record.get("inputs", {})


def causes(before: Record, after: Record, steps: StepPairs) -> str:
    """Take the records of two results, or of two checkpoints."""
    then, now = _circumstances(before), _circumstances(after)
    changes = differences(then, now) or ["nothing that was recorded"]
    lines = [f"What differs in the environment:{bullets(changes)}"]
    changed = [key for key in then if key in now and then[key] != now[key]]
    if any(key in _HARDWARE for key in changed):
        others = [key for key in changed if key not in (*_HARDWARE, *_NO_CAUSE)]
        lines.append(_on_hardware(before, others, steps))
    if not STRATEGIES[strategy := before["settings"]["strategy"]].is_exact:
        lines.append(f"Only strategy exact promises the same bits; this run used {strategy}.")
    return "\n".join(lines)


def _on_hardware(before: Record, others: list[str], steps: StepPairs) -> str:
    settings = before["settings"]
    if settings.get("portable"):
        suspects = ", ".join(others) or "what the task computes outside torch and NumPy"
        return f"The hardware differs, which should not matter under portable. Look at {suspects}."
    check_result = (
        "The hardware differs, and that alone changes the hash: its kernels round otherwise."
    )
    first = _first_to_differ(steps)
    gap = max(_gap(first[0][key], first[1][key]) for key in _COMPARED) if first else 0.0
    if gap > _ROUNDING[before["environment"]["precision"]]:
        check_result += f" But the first difference, {gap:.1e}, is large for rounding."
    if others:
        check_result += f" These may count too: {', '.join(others)}."
    where = "" if settings["device"] == "cpu" else "device: cpu and "
    return (
        f"{check_result}\nFor one hash on any x86-64 processor, train with {where}portable: true."
    )
