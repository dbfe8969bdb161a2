"""One side of a comparison: a run's folder, the records of a user's own loop, or a trace."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from everyrank.study.run_folder import RunFolder, tag_of
from everyrank.utils.errors import DataError
from everyrank.utils.storage import Record, read_record


@dataclass
class Recorded:
    path: Path
    record: Record
    """A result, or the like of one."""
    steps: list[Record]
    is_finished: bool
    can_replay: bool = False
    traces: dict[int, list[Record]] = field(default_factory=dict)
    """The steps that are already known in detail."""

    def checkpoints(self) -> dict[int, Path]:
        found = RunFolder(self.path).checkpoints_tagged(tag_of(self.record["resume_digest"]))
        return {int(path.name.split("-")[1]): path.absolute() for path in found}


def _unfinished(folder: Path) -> Recorded:
    from everyrank.train.checkpoint import files  # Late: it imports torch.

    if not (newest := RunFolder(folder).newest_checkpoints()):
        raise DataError(
            f"{folder}: has no result.json and no checkpoint. Name a folder such as "
            "results/runs/EXPERIMENT/default, the record= folder of a loop, or a trace file."
        )
    run = Recorded(folder, max(newest.values(), key=lambda r: r.get("time", 0)), [], False, True)
    last = run.checkpoints()[run.record["step"]]
    files.verify(last)
    history = files.load(last).history
    run.steps, run.record["world_size"] = history.steps, history.world_sizes[-1]
    return run


def _own_loop(folder: Path) -> Recorded:
    record = read_record(folder / "loop.json", "loop")
    lines = (folder / "steps.jsonl").read_text().splitlines(keepends=True)
    steps = [json.loads(line) for line in lines if line.endswith("\n")]
    traces = {
        int(path.stem.removeprefix("trace-")): read_record(path, "trace")["entries"]
        for path in folder.glob("trace-*.json")
    }
    is_finished = bool(steps) and steps[-1]["step"] == record["settings"]["steps"]
    return Recorded(folder, record, steps, is_finished, traces=traces)


def read_side(path: Path) -> Recorded:
    if path.is_file():
        trace = read_record(path, "trace")
        if "run" not in trace:
            raise DataError(f"{path}: is a loop's trace. Name the folder that it is in.")
        traces = {trace["steps"][-1]["step"]: trace["entries"]}
        return Recorded(path, trace["run"], trace["steps"], False, traces=traces)
    if (path / "loop.json").exists():
        return _own_loop(path)
    if (result := RunFolder(path).result()) is None:
        return _unfinished(path)
    return Recorded(path, result, read_record(path / "steps.json", "steps")["steps"], True, True)
