"""`everyrank status`: each run's state, step, latest metrics and time left."""

import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from everyrank.report import metrics
from everyrank.report.activity import Activity, activity_of
from everyrank.report.started import no_study, run_names, snapshots_in, started_study
from everyrank.study.layout import Layout
from everyrank.study.loading import load_study
from everyrank.study.run_folder import RunFolder, has_diverged
from everyrank.study.schema import Study
from everyrank.study.state import StudyState
from everyrank.utils.errors import StudyError
from everyrank.utils.findings import findings_of, needs_attention
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record

Name = tuple[str, str]
_QUIET_S = 30
_MOST_METRICS = 4


class Line(NamedTuple):
    run: str
    state: str
    step: str = ""
    left: str = ""
    latest: str = ""


def show_status(target: Path) -> None:
    """Take a results folder, or a study file."""
    if target.is_file():
        study = load_study(target)
        _show(f"Study {target}", study.layout, _current_results(study))
        return
    layout, shown = Layout(target), set[Name]()
    snapshots = snapshots_in(target)
    for snapshot in snapshots:
        # Studies that name the same run share its folder. The last to start has the say.
        if names := [name for name in run_names(snapshot) if name not in shown]:
            results = _results_of_snapshot(layout, snapshot)
            _show(f"Study {snapshot}", layout, {name: results[name] for name in names})
            shown.update(names)
    folders = sorted(path for path in target.glob("runs/*/*") if path.is_dir())
    others = [name for path in folders if (name := (path.parent.name, path.name)) not in shown]
    if snapshots:  # The folders of runs that were taken out of a study are of no interest.
        others = [name for name in others if activity_of(layout, *name).is_alive]
    elif not others:
        raise no_study(target)
    if others:
        _show(f"Runs in {target} of no stored study", layout, _stored_results(layout, others))
    elif not shown:
        echo(f"{target}: the study has no experiments.")


def _current_results(study: Study) -> dict[Name, Record | None]:
    state = StudyState(study)
    return {(run.experiment, run.name): state.result(run) for run in study.runs}


def _stored_results(layout: Layout, names: list[Name]) -> dict[Name, Record | None]:
    return {name: RunFolder(layout.run(*name)).result() for name in names}


def _results_of_snapshot(layout: Layout, snapshot: Path) -> dict[Name, Record | None]:
    try:
        with started_study(layout.root, snapshot) as study:
            return _current_results(study)
    except StudyError as error:
        echo(f"a run shown as finished may be out of date, because from here {error}")
        return _stored_results(layout, run_names(snapshot))


def _show(title: str, layout: Layout, results: dict[Name, Record | None]) -> None:
    lines = [_line(layout, name, result) for name, result in results.items()]
    rows = [Line("run", "state", "step", "time left", "latest"), *lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    counts = Counter(line.state for line in lines)
    tally = ", ".join(f"{count} {state}" for state, count in counts.items()) or "no runs"
    echo("\n".join([title, *table, tally]))


def _line(layout: Layout, name: Name, result: Record | None) -> Line:
    label, activity = "/".join(name), activity_of(layout, *name)
    if result and has_diverged(result):
        return Line(label, "diverged", f"{result['metrics']['steps']:,}")
    # A log that looks fresh proves no job; a result that is in place does prove an end.
    if result and activity.state != "running":
        steps, numbers = f"{result['metrics']['steps']:,}", _numbers(result["metrics"])
        if result["metrics"].get("stopped_early"):
            numbers = f"stopped early; {numbers}"
        if any(map(needs_attention, findings_of(result))):
            numbers = f"has WARNINGS, see the report; {numbers}"
        if failed := [check["check"] for check in result["checks"] if not check["passed"]]:
            numbers = f"FAILED the checks: {', '.join(failed)}; {numbers}"
        return Line(label, "finished", f"{steps}/{steps}", latest=numbers)
    line = _unfinished(label, activity)
    log = layout.training_log(*name)
    if activity.state in ("failed", "stopped") and log:
        return line._replace(latest="; ".join(filter(None, [line.latest, f"see {log}"])))
    if activity.state == "not run" and (layout.run(*name) / "result.json").exists():
        return line._replace(latest="the stored result is of other settings, data or code")
    return line


def _unfinished(label: str, activity: Activity) -> Line:
    progress = activity.progress
    if progress is None or activity.state == "starting":
        return Line(label, activity.state)
    step, latest = f"{progress['step']:,}/{progress['steps']:,}", _numbers(progress["latest"])
    if activity.state != "running":
        return Line(label, activity.state, step, latest=latest)
    silent = time.time() - progress["time"]
    place = f"on {progress['host']}"
    if silent > _QUIET_S:
        place += f", last heard {duration(silent)} ago"
    left = "" if progress["seconds_left"] is None else duration(progress["seconds_left"])
    return Line(label, "running", step, left, f"{latest} ({place})".lstrip())


def _numbers(latest: Record) -> str:
    training = [key for key in ("train_loss", "loss", "reward") if key in latest]
    held_out = metrics.of_split(latest, "validation") or metrics.of_split(latest, "test")
    return ", ".join(f"{key} {latest[key]:.4g}" for key in (training + held_out)[:_MOST_METRICS])


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
