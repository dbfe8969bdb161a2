"""Says how far a second run came from the recorded one, and what may have caused it."""

from everyrank.study.divergence import NUMBERS, Divergence, first_divergence, paired
from everyrank.tasks.strategies import STRATEGIES
from everyrank.utils.errors import bullets
from everyrank.utils.storage import Record, differences

_SPLITS = ("train_", "validation_", "test_")
_HARDWARE = ("processor", "instructions", "gpu")
_NO_CAUSE = ("world_size", "git_commit")
# How much of a step's loss or gradient norm rounding can explain, as in the parity check.
_ROUNDING = {"fp32": 1e-3, "bf16": 5e-2}

Steps = list[Record]


def _gap(then: float, now: float) -> float:
    return 0.0 if then == now else abs(now - then) / max(abs(then), abs(now))


def closeness_of_steps(then: Steps, now: Steps) -> str:
    found, both = first_divergence(then, now), paired(then, now)
    if found is None:
        return f"No step's record differs, of the {len(both)} that both runs have."
    changed = differences(*({key: step[key] for key in NUMBERS} for step in found[:2]))
    gaps = {old["step"]: _gap(old["loss"], new["loss"]) for old, new in both}
    widest, last = max(gaps, key=gaps.__getitem__), max(gaps)
    return (
        f"The first step that differs is {found}{':' if changed else '.'}{bullets(changed)}\n"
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


def causes(before: Record, after: Record, steps_then: Steps, steps_now: Steps) -> str:
    """Take the records of two results, or of two checkpoints."""
    then, now = _circumstances(before), _circumstances(after)
    changes = differences(then, now) or ["nothing that was recorded"]
    lines = [f"What differs in the environment:{bullets(changes)}"]
    changed = [key for key in then if key in now and then[key] != now[key]]
    if any(key in _HARDWARE for key in changed):
        others = [key for key in changed if key not in (*_HARDWARE, *_NO_CAUSE)]
        lines.append(_on_hardware(before, others, first_divergence(steps_then, steps_now)))
    if not STRATEGIES[strategy := before["settings"]["strategy"]].is_exact:
        lines.append(f"Only strategy exact promises the same bits; this run used {strategy}.")
    return "\n".join(lines)


def _on_hardware(before: Record, others: list[str], first: Divergence | None) -> str:
    settings = before["settings"]
    if settings.get("portable"):
        suspects = ", ".join(others) or "what the task computes outside torch and NumPy"
        return f"The hardware differs, which should not matter under portable. Look at {suspects}."
    verdict = (
        "The hardware differs, and that alone changes the hash: its kernels round differently."
    )
    gap = max(_gap(first.first[key], first.second[key]) for key in NUMBERS) if first else 0.0
    if gap > _ROUNDING[before["environment"]["precision"]]:
        verdict += f" But the first difference, {gap:.1e}, is large for rounding."
    if others:
        verdict += f" These may count too: {', '.join(others)}."
    where = "" if settings["device"] == "cpu" else "device: cpu and "
    return f"{verdict}\nFor one hash on any x86-64 processor, train with {where}portable: true."
