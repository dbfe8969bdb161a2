"""`checkpoint_store`: a machine with an empty disk goes on from the copies."""

import shutil
import threading
from importlib.util import find_spec
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from helpers import codes_in, flip_byte, own_task_study, steps_of, train_here
from s3_server import HOST, KEY, SECRET, s3_server

from everyrank.train.job import Job, train
from everyrank.utils.errors import StudyError


def study_of(folder, store, **changes):
    sizes = {
        "steps": 8,
        "checkpoint_every": 2,
        "keep_checkpoints": 2,
        "schedule": {"name": "cosine"},
    }
    return own_task_study(folder, "Lazy", checkpoint_store=store and str(store), **sizes | changes)


def stopped_at(study, step):
    train(Job(**vars(Job.from_study(study, study.run("e"))) | {"stop_after": step}))


def assert_resumes_elsewhere(tmp_path, store, step):
    study, unbroken = study_of(tmp_path / "new", store), study_of(tmp_path / "unbroken", None)
    result = train_here(study)
    assert result["resumed_from_step"] == step
    assert result["weights_sha256"] == train_here(unbroken)["weights_sha256"]
    assert steps_of(study, "e") == steps_of(unbroken, "e")
    return result


def test_a_damaged_or_unfinished_copy_is_passed_over(tmp_path):
    study = study_of(tmp_path / "old", store := tmp_path / "store", keep_checkpoints=3)
    for step in (2, 4, 6):
        stopped_at(study, step)
    _, damaged, unfinished = sorted(store.glob("e/default/*"))
    flip_byte(damaged / "state.safetensors", -1)
    (unfinished / "checkpoint.json").unlink()
    assert "damaged_checkpoint" in codes_in(assert_resumes_elsewhere(tmp_path, store, 2))
    assert max(path.name for path in store.glob("e/default/*")).startswith("step-00000008")
    assert len(list(store.glob("e/default/*"))) <= 2


def test_a_checkpoint_without_its_log_is_resumed_and_copied(tmp_path):
    study = study_of(tmp_path / "run", tmp_path / "store")
    stopped_at(study, 4)
    next(study.run("e").folder.glob("checkpoints/history-*")).unlink()
    assert train_here(study)["resumed_from_step"] == 4


def test_a_forced_rerun_does_not_take_the_copies(tmp_path):
    study = study_of(tmp_path / "old", tmp_path / "store")
    train_here(study)
    assert train_here(study, force=True)["resumed_from_step"] == 0


@pytest.mark.parametrize("fault", ["down", "stuck", "corrupting"])
def test_a_bad_store_loses_nothing_and_is_reported(tmp_path, monkeypatch, fault):
    released = threading.Event()

    def put_file(_, source, target):
        if fault == "down":
            raise ConnectionRefusedError("nobody is there")
        released.wait() if fault == "stuck" else shutil.copy(__file__, target)

    monkeypatch.setattr(LocalFileSystem, "put_file", put_file)
    study = study_of(tmp_path / "run", tmp_path / "store", stall_timeout=2)
    result = train_here(study)
    (message,) = (f["message"] for f in result["findings"] if f["code"] == "store_failed")
    cause = {
        "down": "nobody is there",
        "stuck": "not done in 2 s",
        "corrupting": "came back changed",
    }
    assert cause[fault] in message
    assert result["weights_sha256"] == train_here(study_of(tmp_path / "b", None))["weights_sha256"]
    assert not list(tmp_path.glob("store/*/*/*/checkpoint.json"))


@pytest.mark.parametrize(("fault", "step"), [("stalled", 0), ("slow", 4)])
def test_a_download_is_waited_for_while_bytes_arrive(tmp_path, monkeypatch, fault, step):
    stopped_at(study_of(tmp_path / "old", tmp_path / "store"), 4)
    released = threading.Event()

    def get_file(_, source, target):
        if source.endswith("state.safetensors"):
            with Path(target).open("wb", buffering=0) as file:
                for _ in range(30):
                    file.write(b"0")
                    released.wait(0.1 if fault == "slow" else None)
        shutil.copy(source, target)

    monkeypatch.setattr(LocalFileSystem, "get_file", get_file)
    result = train_here(study_of(tmp_path / "new", tmp_path / "store", stall_timeout=2))
    released.set()
    assert result["resumed_from_step"] == step
    messages = " ".join(finding["message"] for finding in result["findings"])
    assert ("nothing has arrived for 2 s" in messages) == (fault == "stalled")


def test_credentials_in_the_address_are_refused_unshown(tmp_path):
    with pytest.raises(StudyError, match="credentials in the environment") as refusal:
        study_of(tmp_path, "s3://key:hidden@bucket/runs")
    assert "hidden" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("weed") and find_spec("s3fs")), reason="needs SeaweedFS and the s3 extra"
)
def test_on_a_real_s3_server(tmp_path, tmp_path_factory, monkeypatch):
    with s3_server(tmp_path_factory.mktemp("s3")) as relay:
        monkeypatch.setenv("no_proxy", HOST)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{relay.server_address[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        fsspec.filesystem("s3").mkdir("lab")
        stopped_at(study_of(tmp_path / "old", "s3://lab/runs"), 5)
        assert "store_failed" not in codes_in(
            assert_resumes_elsewhere(tmp_path, "s3://lab/runs", 5)
        )
        fsspec.get_filesystem_class("s3").clear_instance_cache()
