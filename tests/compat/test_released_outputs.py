"""What each release has stored opens in this one. tests/released/store.py wrote the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checks_of, steps_of, train_here
from safetensors.torch import load_file

from everyrank import ShardDataset, load_study, load_tables
from everyrank.data.shards.manifest import recorded_shards
from everyrank.data.shards.zstd import size_and_xxh128
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.jobs import shard_dataset
from everyrank.study.state import StudyState
from everyrank.utils.storage import read_record


@pytest.fixture(params=["7ebf85f", "68737ac"])
def study(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / request.param, tmp_path / "study"))
    return load_study("study.yaml")


@pytest.fixture(autouse=True)
def without_a_cut_validation_split(monkeypatch):
    """These runs have `keep_best`, for which an upgrade would give them other data."""
    monkeypatch.setattr("everyrank.tasks.keys.ExperimentKeys.chooses", False)


def samples_in(folder):
    return [{key: str(value) for key, value in sample.items()} for sample in ShardDataset(folder)]


@pytest.mark.parametrize(("name", "count"), [("rows", 16), ("images", 10), ("songs", 4)])
def test_its_shards_open_and_are_what_the_source_gives_today(study, name, count):
    folder = study.layout.data(name)
    then = read_record(folder / "dataset.json", "dataset")
    stored = {split: samples_in(folder / split) for split in then["splits"]}
    assert sum(map(len, stored.values())) == count
    shard_dataset(study, name)
    assert {split: samples_in(folder / split) for split in stored} == stored
    assert read_record(folder / "dataset.json", "dataset")["fingerprint"] == then["fingerprint"]


def test_its_audits_manifests_and_tables_open(study):
    for name in study.datasets:
        assert checks_of(read_record(study.layout.audit(name), "audit"))["shards_intact"]["passed"]
    listed = recorded_shards(study.layout.data("existing") / "manifest.json")
    assert listed == {"shard_0.tar.zst": size_and_xxh128(Path("sources/existing/shard_0.tar.zst"))}
    assert len(load_tables()["steps"]) == 12


def test_its_finished_run_is_kept_and_its_checkpoint_is_trained_on(study):
    finished = json.loads((study.run("finished").folder / "result.json").read_text())
    shard_dataset(study, "rows")
    assert train_here(study, "finished") == finished

    result = train_here(study, "unfinished")
    assert (result["resumed_from_step"], result["ledger"]) == (8, finished["ledger"])
    assert all(check["passed"] for check in result["checks"])
    # Within rounding, since another processor may have stored the fixtures.
    expected = [pytest.approx(step, rel=1e-5) for step in steps_of(study, "finished")]
    found = zip(steps_of(study, "unfinished"), steps_of(study, "finished"), strict=True)
    assert [{key: now[key] for key in then} for now, then in found] == expected
    torch.testing.assert_close(*(load_file(run.folder / "model.safetensors") for run in study.runs))

    write_report(StudyResults.gather(study))
    tables = load_tables()
    assert tables["runs"]["status"].tolist() == ["finished", "finished"]
    assert tables["ranks"].groupby("experiment")["samples"].sum().tolist() == [52, 52]


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/68737ac", tmp_path / "study"))
    shard_dataset(load_study("study.yaml"), "rows")
    return lambda **changes: StudyState(load_study("study.yaml", overrides=changes))


def finished_with(upgraded, **settings):
    state = upgraded(experiments={"finished": settings})
    return state.result(state.study.run("finished"))


def test_a_key_that_the_release_lacked_counts_once_it_is_set(upgraded):
    assert finished_with(upgraded, metrics=[]) is not None
    assert finished_with(upgraded, metrics=["accuracy"]) is None
