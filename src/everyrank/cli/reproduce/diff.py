"""`everyrank diff` and `everyrank try`: where two runs part, and why."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from everyrank.cli.reproduce import traces
from everyrank.cli.reproduce.recorded import Recorded, read_side
from everyrank.data.mixtures import dataset_folders
from everyrank.data.shards.codec import KEY, content_hash
from everyrank.data.shards.reader import ShardDataset
from everyrank.data.sources.causes import abridged
from everyrank.study.divergence import first_divergence, paired
from everyrank.study.run_folder import RunFolder
from everyrank.utils.errors import DataError, EveryrankError, TrainingError, bullets
from everyrank.utils.progress import echo
from everyrank.utils.settings import flattened
from everyrank.utils.storage import Record
from everyrank.workflow.launch.launcher import launch

_HARDWARE = ("processor", "instructions", "gpu", "backend", "threads", "precision")
_MOST_LINES = 12


def _facts(record: Record) -> dict[str, Record]:
    environment = record["environment"]
    data = flattened({"dataset": record.get("dataset", {}), "inputs": record.get("inputs", {})})
    data |= {key: record.get(key) for key in ("data_fingerprint", "starting_point")}
    ours = {key: environment.get(key) for key in ("everyrank", "git_commit")}
    return {
        "settings": flattened(record["settings"]),
        "data": data | record.get("revisions", {}) | record.get("hub_commits", {}),
        "code": {k: v for k, v in record.get("code", {}).items() if k != "everyrank"} | ours,
        "libraries": {k: v for k, v in environment.items() if k not in (*_HARDWARE, *ours)},
        "hardware": {key: environment.get(key) for key in _HARDWARE}
        | {"ranks": record.get("world_size")},
    }


def _short(value: object) -> str:
    text = str(value)
    return text[:12] if len(text) >= 40 and text.isalnum() else text


def _circumstances(a: Recorded, b: Recorded) -> Iterator[str]:
    of_b = _facts(b.record)
    for topic, first in _facts(a.record).items():
        second = of_b[topic]
        # A key that only a later release has, and that is not set, is no difference.
        keys = [k for k in first | second if (first.get(k) or None) != (second.get(k) or None)]
        lines = [f"{k}: {_short(first.get(k))} in A, {_short(second.get(k))} in B" for k in keys]
        more = [f"and {len(lines) - _MOST_LINES} more"] if lines[_MOST_LINES:] else []
        yield f"{topic}:{bullets(lines[:_MOST_LINES] + more) if lines else ' the same'}"


def _changed_samples(a: Recorded, b: Recorded) -> str | None:
    """The order of an epoch follows from all its data, so a trace alone would not name these."""
    if not (a.can_replay and b.can_replay):
        return None
    folders = [RunFolder(run.path).shards_of(run.record) for run in (a, b)]
    if None in folders or a.record["data_fingerprint"] == b.record["data_fingerprint"]:
        return None
    found: list[dict[int, str]] = []
    for run, data in zip((a, b), filter(None, folders), strict=True):
        found.append({})
        for dataset, folder in dataset_folders(data, run.record["settings"]["dataset"]).items():
            for sample in ShardDataset(folder / "train"):
                name = f"sample {int(sample.pop(KEY)) + 1}" + f" of {dataset}" * (folder != data)
                name += f" ({sample['source']})" if "source" in sample else ""
                found[-1].setdefault(content_hash(sample), name)
    only = [
        [name for key, name in own.items() if key not in other]
        for own, other in (found, found[::-1])
    ]
    lines = [
        f"{len(names):,} only in {side}: {abridged(names)}"
        for side, names in zip("AB", only, strict=True)
        if names
    ]
    return (
        f"The training samples differ, and so does their order:{bullets(lines)}" if lines else None
    )


def _trace_of(side: str, run: Recorded, step: int) -> list[Record] | None:
    """Return None, and say how to get the trace, if it cannot be had here."""
    if step in run.traces:
        return run.traces[step]
    advice = f"everyrank trace RUN_DIR --step {step} --out FILE"
    if run.can_replay:
        try:
            return traces.replay(run, step)
        except EveryrankError as error:
            echo(f"{side} cannot be replayed here. {error}")
    if run.path.is_dir() and not run.can_replay:
        echo(f"To learn which tensor differs, run {side} again with trace_step={step}.")
    else:
        echo(f"To learn which tensor differs, run this where {side} was trained: {advice}")
    return None


def _without_a_divergence(a: Recorded, b: Recorded) -> bool:
    common = [step["step"] for step, _ in paired(a.steps, b.steps)]
    if not common:
        raise DataError(f"{a.path} and {b.path} have no step's record in common.")
    hashes = {run.record.get("weights_sha256") for run in (a, b)}
    ends = [run.steps[-1]["step"] for run in (a, b)]
    if not (a.is_finished and b.is_finished):
        echo(f"The runs agree in the {len(common):,} steps that both have records of.")
        return True
    if ends[0] != ends[1]:
        echo(f"The runs part at step {min(ends) + 1}, which only the longer one has.")
        return False
    if len(hashes - {None}) > 1:
        echo(
            f"The records agree up to their end at step {ends[0]}, but the weights differ. Look at "
            "the buffers, the frozen weights, and what the task exports."
        )
        return False
    echo(f"The runs are the same, bit for bit, in all {len(common):,} steps.")
    scores = [run.record.get("metrics", {}) for run in (a, b)]
    losses = (name for name in scores[0].keys() & scores[1].keys() if name.endswith("_loss"))
    if other := sorted(name for name in losses if repr(scores[0][name]) != repr(scores[1][name])):
        echo(f"Their {', '.join(other)} differs all the same: look at the held-out data.")
    return True


def diff(first: Path, second: Path) -> bool:
    """Return whether the two runs are the same, as far as both have come."""
    a, b = read_side(first), read_side(second)
    echo("\n".join([f"A: {first}", f"B: {second}", *_circumstances(a, b)]))
    if (found := first_divergence(a.steps, b.steps)) is None:
        return _without_a_divergence(a, b)
    echo(f"The runs part at {found}.")
    if changed := _changed_samples(a, b):
        echo(changed)
    of_a, of_b = _trace_of("A", a, found.step), _trace_of("B", b, found.step)
    if of_a and of_b:
        echo(traces.first_difference(of_a, of_b))
    return False


def _run_script(
    command: list[str], ranks: int, folder: Path, steps: int, trace: int | None
) -> Recorded:
    variables = {"EVERYRANK_TRY": json.dumps([str(folder), trace, steps])}
    # Unless the user fixes it, Python orders a set of strings differently in each process.
    variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or str(ranks)
    log = folder.with_suffix(".log")
    if launch(command, ranks, log=log, quiet=True, variables=variables):
        output = log.read_text(errors="replace")[-3000:]
        raise TrainingError(f"{command[0]} failed on {ranks} ranks:\n{output}")
    if not (folder / "loop.json").exists():
        raise DataError(f"{command[0]}: ended without using Steps or ExactTrainer.")
    return read_side(folder)


def try_script(command: list[str], steps: int) -> bool:
    """Return whether a script's first steps are the same on one rank and on two."""
    if not Path(command[0]).is_file():
        raise DataError(f"{command[0]}: does not exist. Name a Python script.")
    with tempfile.TemporaryDirectory(prefix="everyrank-") as temporary:

        def on_one_and_two(most: int, trace: int | None) -> list[Recorded]:
            return [
                _run_script(command, n, Path(temporary, f"{n}-{trace}"), most, trace)
                for n in (1, 2)
            ]

        echo(f"Running the first {steps} steps of {command[0]} on 1 rank, and then on 2")
        one, two = on_one_and_two(steps, None)
        if not paired(one.steps, two.steps):
            raise DataError(f"{command[0]}: took no step. Let it iterate over Steps, or train.")
        if (found := first_divergence(one.steps, two.steps)) is None:
            echo(f"They agree: all {len(one.steps)} steps are the same, bit for bit.")
            return True
        echo(f"They differ: 1 rank (A) and 2 ranks (B) part at {found}. Tracing that step")
        one, two = on_one_and_two(found.step - one.steps[0]["step"] + 1, found.step)
        echo(traces.first_difference(one.traces[found.step], two.traces[found.step]))
        return False
