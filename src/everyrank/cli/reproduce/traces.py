"""Replays one step of a run in detail, and finds the first tensor that differs in two traces."""

import math
import tempfile
from itertools import zip_longest
from pathlib import Path

from everyrank.cli.reproduce import second_run
from everyrank.cli.reproduce.recorded import Recorded, read_side
from everyrank.study.divergence import first_divergence
from everyrank.utils.errors import DataError
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, read_record, write_record

_STAGES = {
    "sample": "a sample",
    "start": "a weight from before the step",
    "batch": "the batch that is built from the same samples",
    "module": "a module's output",
    "gradient": "a gradient, after the same forward pass",
    "update": "the optimizer's update, from the same gradient",
}
# The largest relative difference that a few roundings explain.
_ROUNDING = {"float64": 1e-14, "float32": 4e-6, "float16": 4e-3, "bfloat16": 3e-2}
_OF_A_RUN = [
    "settings",
    "environment",
    "code",
    "inputs",
    "results_version",
    "dataset",
    "world_size",
]
_OF_A_RUN += ["data_fingerprint", "starting_point", "revisions", "hub_commits"]


class NotReplayable(DataError):
    """The step comes out differently here, so a trace of it would not be the run's."""


def replay(run: Recorded, step: int) -> list[Record]:
    """Train from the nearest checkpoint before a step, and return that step's trace."""
    if step not in (record["step"] for record in run.steps):
        last = run.steps[-1]["step"] if run.steps else 0
        raise DataError(f"{run.path}: has no record of step {step}. Its last step is {last}.")
    start = max((at for at in run.checkpoints() if at < step), default=None)
    echo(f"Replaying {run.path} from step {start or 0} to step {step}")
    folder, record = run.path.resolve(), run.record
    run = Recorded(folder, record, run.steps, run.is_finished)
    with (
        second_run.in_working_directory(run),
        tempfile.TemporaryDirectory(prefix="everyrank-") as temporary,
    ):
        scratch, settings = Path(temporary), second_run.settings_of(record)
        ranks = 1 if settings.tensor_slices else settings.tensor_parallel
        ranks = ranks if settings.strategy_spec.is_exact else second_run.recorded_ranks(record)
        data, trace = second_run.find_data(run, scratch), scratch / "trace.json"
        # torch can use older instructions than the processor has, as the run may have done.
        older = record["environment"].get("instructions", "").lower()
        variables = {"ATEN_CPU_CAPABILITY": older} if older in ("default", "avx2") else {}
        second = second_run.SecondRun(folder, data, scratch / "run", start, step, trace)
        second_run.start(second, ranks, settings.device, scratch / "log", variables)
        traced = read_record(trace, "trace")
    if found := first_divergence(run.steps, traced["steps"]):
        raise NotReplayable(
            f"{folder}: does not repeat here: its replay differs from its record at {found}. Its "
            "code, data or machine have changed, or the run met a fault that does not recur."
        )
    return traced["entries"]


def write_trace_of(folder: Path, step: int, out: Path) -> None:
    run = read_side(folder)
    if not run.can_replay:
        raise DataError(
            f"{folder}: is no run of a study. In your own loop, pass trace_step={step}."
        )
    trace = {
        "run": {key: run.record[key] for key in _OF_A_RUN if key in run.record},
        "steps": [record for record in run.steps if record["step"] <= step],
        "entries": replay(run, step),
    }
    write_record(out, "trace", trace)
    echo(f"The trace of step {step}: {out}")


def _size_of_difference(first: Record, second: Record) -> str:
    if "sketch" not in first or "sketch" not in second:
        texts = [entry.get("text", "a tensor") for entry in (first, second)]
        return f"It is {texts[0]} in A, and {texts[1]} in B."
    forms = [f"{entry['dtype']} {entry['shape']}" for entry in (first, second)]
    if forms[0] != forms[1]:
        return f"It is {forms[0]} in A, and {forms[1]} in B."
    distance = math.dist(first["sketch"], second["sketch"])
    relative = distance / (max(first["norm"], second["norm"]) or 1)
    is_small = relative <= _ROUNDING.get(first["dtype"], -1)
    verdict = "That looks like rounding." if is_small else "That is too large for rounding."
    return f"It is {forms[0]}, and differs by about {relative:.1e} of its norm. {verdict}"


def first_difference(of_a: list[Record], of_b: list[Record]) -> str:
    for stage, description in _STAGES.items():
        pairs = zip_longest(*([e for e in trace if e["stage"] == stage] for trace in (of_a, of_b)))
        for first, second in pairs:
            names = [entry["name"] if entry else "nothing more" for entry in (first, second)]
            if names[0] == names[1] and first["crc"] == second["crc"]:
                continue
            is_of_a_micro_batch = stage in ("sample", "batch", "module")
            place = f", in micro-batch {(first or second)['micro_batch'] + 1}"
            opening = f"The first thing that differs is {description}"
            opening += place if is_of_a_micro_batch else ""
            if names[0] != names[1]:
                return f"{opening}: A has {names[0]} where B has {names[1]}."
            return f"{opening}: {names[0]}.\n{_size_of_difference(first, second)}"
    return "No sample, batch, output, gradient or weight differs in that step's traces."
