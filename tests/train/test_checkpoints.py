"""No work is lost or done twice: which checkpoints stay, and which one a run carries on from."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from helpers import flip_byte, killed_after, own_task_study, steps_of, train_here

from everyrank.core import watchdog
from everyrank.train.checkpoint import files as checkpoints
from everyrank.utils.errors import DataError


def study_in(folder, **changes):
    return own_task_study(folder, "Plain", **{"steps": 9, "checkpoint_every": 2} | changes)


def saved(study):
    return sorted(study.run("e").folder.glob("checkpoints/step-*"))


def saved_steps(study):
    return [int(path.name.split("-")[1]) for path in saved(study)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    study = study_in(tmp_path_factory.mktemp("unbroken"))
    return train_here(study), steps_of(study, "e")


@pytest.fixture
def killed(tmp_path):
    study = study_in(tmp_path)
    with killed_after(6):
        train_here(study)
    assert saved_steps(study) == [2, 4, 6]
    return study


def assert_resumes(study, unbroken, step):
    result = train_here(study)
    assert result["resumed_from_step"] == step
    for key in ("weights_sha256", "ledger", "evaluations"):
        assert result[key] == unbroken[0][key]
    assert steps_of(study, "e") == unbroken[1]


@pytest.mark.parametrize("name", ["checkpoint.json", "state.safetensors", "history-*.jsonl"])
def test_a_passing_read_error_stops_the_job_and_deletes_nothing(
    killed, unbroken, monkeypatch, name
):
    open_path = Path.open

    def stale(path, *arguments, **options):
        if path.match(name):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return open_path(path, *arguments, **options)

    with monkeypatch.context() as patched, pytest.raises(DataError, match="Stale file handle"):
        patched.setattr(Path, "open", stale)
        train_here(killed)
    assert_resumes(killed, unbroken, 6)


def test_a_newer_format_stops_the_job_and_deletes_nothing(killed):
    for folder in saved(killed):
        record = json.loads((folder / "checkpoint.json").read_text())
        (folder / "checkpoint.json").write_text(json.dumps(record | {"version": 99}))
    with pytest.raises(DataError, match="Upgrade everyrank"):
        train_here(killed)
    assert saved_steps(killed) == [2, 4, 6]


def test_a_copy_without_hidden_files_carries_on(killed, unbroken, tmp_path):
    hidden = shutil.ignore_patterns(".*")
    shutil.copytree(killed.layout.root, tmp_path / "copy/results", ignore=hidden)
    assert_resumes(study_in(tmp_path / "copy"), unbroken, 6)


@pytest.mark.parametrize("damaged", ["step-00000006-*/state.safetensors", "history-*.jsonl"])
def test_a_damaged_checkpoint_is_passed_over(killed, unbroken, damaged):
    (path,) = killed.run("e").folder.glob(f"checkpoints/{damaged}")
    flip_byte(path, -3)
    assert_resumes(killed, unbroken, 4)


def test_damage_at_the_start_of_the_log_costs_only_its_rows(killed, unbroken):
    flip_byte(next(killed.run("e").folder.glob("checkpoints/history-*")), 5)
    result = train_here(killed)
    assert (result["resumed_from_step"], result["weights_sha256"]) == (
        6,
        unbroken[0]["weights_sha256"],
    )


def test_undoing_an_unfinished_change_of_world_size_trains_nothing(tmp_path):
    first = train_here(study := study_in(tmp_path))
    with killed_after(2):
        train_here(study_in(tmp_path, world_size=2))
    assert train_here(study)["metrics"] == first["metrics"]


def test_old_checkpoints_stay_if_the_new_one_does_not_read_back(tmp_path, monkeypatch):
    study, save = study_in(tmp_path, keep_checkpoints=1), checkpoints.save

    def save_badly(folder, checkpoint, log):
        save(folder, checkpoint, log)
        if checkpoint.history.step == 4:
            flip_byte(folder / "state.safetensors", -1)

    monkeypatch.setattr(checkpoints, "save", save_badly)
    with pytest.raises(DataError, match="is cut short or changed"):
        train_here(study)
    assert saved_steps(study) == [2, 4]


def test_a_kill_after_the_last_checkpoint_trains_nothing_again(tmp_path, unbroken):
    with killed_after(9):
        train_here(study := study_in(tmp_path))
    assert_resumes(study, unbroken, 9)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: flip_byte(path, -1)])
def test_lost_weights_come_back_from_the_last_checkpoint(tmp_path, unbroken, harm):
    train_here(study := study_in(tmp_path))
    harm(study.run("e").folder / "model.safetensors")
    shutil.rmtree(study.layout.store / "runs")
    assert_resumes(study, unbroken, 9)


def test_a_finished_run_is_kept_and_only_force_starts_over(tmp_path, unbroken):
    first = train_here(study := study_in(tmp_path))
    assert train_here(study)["metrics"] == first["metrics"], "even the speed, so it did not run"
    with killed_after(4):
        train_here(study, force=True)
    assert (
        json.loads((study.run("e").folder / "result.json").read_text())["metrics"]
        == first["metrics"]
    )
    assert_resumes(study, unbroken, 4)  # As a cluster's retry of the forced job does.
    assert {path.name[:5] for path in study.run("e").folder.glob("checkpoints/*")} == {
        "step-",
        "histo",
        "publi",
        "rerun",
    }


def test_another_world_size_for_a_finished_run_is_really_trained(tmp_path):
    train_here(study_in(tmp_path))
    assert train_here(study_in(tmp_path, world_size=2))["resumed_from_step"] == 0


def test_an_unfinished_run_outlives_a_trial_of_other_settings(killed, unbroken, tmp_path, capsys):
    assert train_here(study_in(tmp_path, steps=1))["resumed_from_step"] == 0
    assert (
        "belong to other settings, data or code (steps: 9 then, 1 now)" in capsys.readouterr().out
    )
    assert_resumes(killed, unbroken, 6)


def test_a_change_that_was_trained_and_is_then_undone_trains_nothing(tmp_path):
    first = train_here(study := study_in(tmp_path))
    train_here(study_in(tmp_path, seed=1))
    assert train_here(study) == first
    train_here(study_in(tmp_path, seed=2))
    assert len({path.name[-12:] for path in saved(study)}) == 2, "only the last result's is kept"


def test_resume_from_takes_a_checkpoint_with_or_without_its_log(killed, unbroken, tmp_path, capsys):
    assert_resumes(study_in(tmp_path / "a", resume_from=saved(killed)[1]), unbroken, 4)
    alone = shutil.copytree(saved(killed)[1], tmp_path / "alone")
    study = study_in(tmp_path / "b", resume_from=alone)
    assert train_here(study)["weights_sha256"] == unbroken[0]["weights_sha256"]
    assert steps_of(study, "e") == unbroken[1][4:]
    assert "the tables will lack the earlier steps" in capsys.readouterr().out


def test_a_checkpoint_does_not_grow_with_the_steps(tmp_path):
    study = study_in(tmp_path, steps=120, checkpoint_every=20, keep_checkpoints=9)
    train_here(study)
    sizes = [sum(file.stat().st_size for file in folder.iterdir()) for folder in saved(study)]
    assert max(sizes) - min(sizes) < 50


def test_everything_stored_follows_the_umask(tmp_path):
    before = os.umask(0o002)
    try:
        train_here(study := study_in(tmp_path, keep_best=True))
    finally:
        os.umask(before)
    stored = [path for path in study.layout.root.rglob("[!.]*") if path.is_file()]
    assert len([path for path in stored if path.suffix == ".safetensors"]) == 7
    assert {path.stat().st_mode & 0o777 for path in stored} == {0o664}


def test_a_slow_write_is_not_taken_for_a_stall(tmp_path, monkeypatch):
    save, stalls = checkpoints.save, []
    monkeypatch.setattr(
        watchdog.Watchdog, "_report_and_exit", lambda *_: stalls.append(time.time())
    )
    monkeypatch.setattr(checkpoints, "save", lambda *given: time.sleep(4.5) or save(*given))
    train_here(study_in(tmp_path, steps=1, stall_timeout=1.9))
    assert stalls == []
