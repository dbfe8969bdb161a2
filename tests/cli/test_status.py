"""`everyrank status`, `load_tables` and `everyrank report` on a study in progress."""

import json
import os
import shutil
import socket
import sys
import time

import filelock
import pytest
from helpers import run
from reported import STUDY, change_record, copy_of_trained

from everyrank import load_tables
from everyrank.cli import main
from everyrank.report import plots
from everyrank.utils.storage import write_record

pytestmark = pytest.mark.slow
RUN = "ranks/seed-1__world_size-1"
LAUNCHED = "torchrun --standalone\n"
TRAINING = LAUNCHED + "starting at step 0\n"
HERE = socket.gethostname()


@pytest.fixture
def results(tmp_path_factory, tmp_path, monkeypatch):
    """Seen from another directory than the study's."""
    monkeypatch.chdir(tmp_path)
    return copy_of_trained(tmp_path_factory, tmp_path) / "results"


def interrupt(results, host=None, age=0, log=None):
    """Take one run back to step 5, with its last checkpoint at step 4 and half a line after it."""
    folder = results / "runs" / RUN
    (folder / "result.json").unlink()
    shutil.rmtree(results / "store/runs" / RUN)
    (history,) = folder.glob("checkpoints/history-*.jsonl")
    history.write_text(history.read_text()[:-20])
    if host:
        latest = {"step": 5, "epoch": 2, "loss": 0.25, "validation_loss": 0.5}
        progress = {"step": 5, "steps": 6, "seconds_left": 3900, "latest": latest}
        place = {"host": host, "pid": 1, "time": time.time() - age}
        write_record(folder / "progress.json", "progress", progress | place)
    if log is not None:
        path = results / f"logs/train/{RUN}/key.log"
        path.parent.mkdir(parents=True)
        path.write_text(log)
        os.utime(path, (time.time() - age,) * 2)
    return folder


def status(capsys, *arguments):
    capsys.readouterr()
    assert main(["status", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def line_of(output, label=RUN):
    (line,) = (line for line in output.splitlines() if line.startswith(label))
    return " ".join(line.split()[1:])


def test_a_running_job_shows_its_step_metrics_and_time_left_without_torch(results):
    code = "import sys; from everyrank.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    with filelock.FileLock(interrupt(results, HERE, log=TRAINING) / ".lock"):
        output = run(sys.executable, "-c", code, "status", results).stdout
    assert line_of(output) == f"running 5/6 1h 05m loss 0.25, validation_loss 0.5 (on {HERE})"
    assert "1 running, 16 finished" in output
    assert not {"torch", "pandas", "scipy"} & set(output.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("signs", "start"),
    [
        ({}, "not run"),
        ({"log": LAUNCHED}, "starting"),
        ({"log": LAUNCHED, "age": 1000}, "stopped see"),
        ({"log": LAUNCHED + "error: rank 0: no\n"}, "failed see"),
        ({"host": HERE, "log": TRAINING}, "stopped 5/6 loss 0.25"),
        ({"host": "node7", "log": TRAINING, "age": 100}, "running 5/6 1h 05m loss"),
        ({"host": "node7", "log": TRAINING, "age": 1000}, "stopped 5/6 loss"),
        ({"host": "node7", "log": TRAINING + "slurmstepd: error: CANCELLED\n"}, "failed 5/6"),
    ],
)
def test_a_job_without_a_lock_is_judged_by_its_signs_of_life(results, capsys, signs, start):
    interrupt(results, **signs)
    assert line_of(status(capsys, results)).startswith(start)


def test_an_outdated_result_and_a_failed_check_do_not_pass_for_finished(results, capsys):
    change_record(results / "runs/cnn/default/result.json", data_fingerprint="of other data")
    change_record(results / "runs" / RUN / "result.json", checks=[{"check": "x", "passed": False}])
    output = status(capsys, results)
    assert line_of(output, "cnn/").startswith("not run the stored result is of other settings")
    assert "FAILED the checks: x" in line_of(output)


def test_each_study_that_shares_the_folder_is_shown_and_each_run_once(results, capsys):
    experiments = {"later": STUDY["experiments"]["cnn"], "ranks": STUDY["experiments"]["ranks"]}
    (results / "studies/t").mkdir()
    for path in ("study.json", "studies/t/study.json"):
        (results / path).write_text(json.dumps(STUDY | {"experiments": experiments}))
    output = status(capsys, results)
    assert output.index("later/default") < output.index(RUN) < output.index("cnn/default")
    assert line_of(output).startswith("finished 6/6 train_loss")
    assert load_tables(results)["runs"]["status"].tolist() == ["not run"] + ["finished"] * 4


def test_without_the_sources_or_a_stored_study_the_folders_still_tell(results, capsys):
    interrupt(results, "node7")
    (results.parent / "rows.csv").unlink()
    output = status(capsys, results)
    assert "may be out of date" in output
    assert "1 running, 16 finished" in output
    assert len(load_tables(results)["runs"]) == 17
    assert "are older than the runs" in capsys.readouterr().out
    shutil.rmtree(results / "studies")
    (results / "study.json").unlink()
    assert line_of(status(capsys, results)).startswith("running")


@pytest.mark.parametrize("command", ["status", "report"])
def test_a_folder_without_a_study_is_refused_with_a_hint(results, capsys, command):
    with pytest.raises(SystemExit):
        main([command, str(results.parent)])
    assert f"no study has been started here. Did you mean {results}?" in capsys.readouterr().err


@pytest.mark.parametrize("has_old_tables", [True, False])
def test_load_tables_has_the_steps_so_far_and_writes_nothing(results, has_old_tables):
    interrupt(results, "node7", log=TRAINING)
    if not has_old_tables:
        shutil.rmtree(results / "tables")
    before = {path: path.stat().st_mtime for path in results.rglob("*")}
    tables = load_tables(results)
    its_own = "experiment == 'ranks' and run == 'seed-1__world_size-1'"
    (row,) = tables["runs"].query(its_own).itertuples()
    assert (row.status, row.steps_done) == ("running", 5)
    assert tables["steps"].query(its_own)["step"].tolist() == [1, 2, 3, 4, 5]
    assert tables["evaluations"].query(its_own)["step"].tolist() == [4]
    assert "validation_loss" not in tables["steps"]
    assert before == {path: path.stat().st_mtime for path in results.rglob("*")}


def test_the_steps_of_other_settings_are_left_out(results):
    (history,) = interrupt(results, log=LAUNCHED).glob("checkpoints/history-*.jsonl")
    history.rename(history.with_name("history-000000000000.jsonl"))
    assert "seed-1__world_size-1" not in set(load_tables(results)["steps"]["run"])


def test_a_report_in_mid_study_is_incomplete_and_is_overtaken_by_the_run(results, monkeypatch):
    monkeypatch.setattr(plots, "embed", lambda *_: "")
    result = (results / "runs" / RUN / "result.json").read_text()
    folder = interrupt(results, "node7", log=TRAINING)
    assert main(["report", str(results)]) == 0
    page = (results / "report.html").read_text()
    assert "The study is incomplete" in page
    assert "Runs without a result: 1 running" in page
    (folder / "result.json").write_text(result)
    (folder / "progress.json").unlink()
    shutil.rmtree(results / "logs")
    assert set(load_tables(results)["runs"]["status"]) == {"finished"}
