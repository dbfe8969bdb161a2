"""What each release has stored opens in this one. tests/released/store.py wrote the files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checks_of, replay_here, steps_of, train_here
from safetensors.torch import load_file

from everyrank import ShardDataset, load_model, load_study, load_tables
from everyrank.cli import main
from everyrank.cli.reproduce.second_run import settings_of
from everyrank.data.shards.manifest import recorded_shards
from everyrank.data.shards.zstd import size_and_xxh128
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.jobs import shard_dataset
from everyrank.study.state import StudyState
from everyrank.train.history import numbers_of
from everyrank.utils.storage import read_record

RUNS = ("finished", "unfinished")


def as_it_was(**settings):
    """Those runs had no activation and a lower rate, and chose by their test loss."""
    linear = {"model": {"activation": "none"}, "optimizer": {"lr": 0.001}} | settings
    study = load_study("study.yaml", overrides={"experiments": dict.fromkeys(RUNS, linear)})
    runs = {name: {"default": replace(study.run(name), chooses=False)} for name in RUNS}
    return replace(study, experiments=runs)


@pytest.fixture(params=["7ebf85f", "68737ac", "4554455"])
def study(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / request.param, tmp_path / "study"))
    return as_it_was()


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
    assert (load_tables()["steps"]["experiment"] == "finished").sum() == 12


def test_its_finished_run_is_kept_and_its_checkpoint_is_trained_on(study):
    finished = json.loads((study.run("finished").folder / "result.json").read_text())
    shard_dataset(study, "rows")
    taken_over = train_here(study, "finished")
    assert taken_over["resumed_from_step"] == 12, "it is only scored again"
    assert taken_over["weights_sha256"] == finished["weights_sha256"]

    result = train_here(study, "unfinished")
    assert (result["resumed_from_step"], result["ledger"]) == (8, finished["ledger"])
    assert all(check["passed"] for check in result["checks"])
    # Within rounding, since another processor may have stored the fixtures.
    stored = list(map(numbers_of, steps_of(study, "finished")))
    expected = [pytest.approx(step, rel=1e-5) for step in stored]
    found = zip(steps_of(study, "unfinished"), stored, strict=True)
    assert [{key: now[key] for key in then} for now, then in found] == expected
    torch.testing.assert_close(*(load_file(run.folder / "model.safetensors") for run in study.runs))

    write_report(StudyResults.gather(study))
    tables = load_tables()
    assert tables["runs"]["status"].tolist() == ["finished", "finished"]
    assert tables["ranks"].groupby("experiment")["samples"].sum().tolist() == [52, 52]


def test_its_run_loads_predicts_and_is_replayed(study, monkeypatch, capsys):
    folder = study.run("finished").folder
    assert isinstance(load_model(folder).activation, torch.nn.Identity)
    assert main(["predict", str(folder), "demo-table", "--out", "out.csv"]) == 0
    assert len(Path("out.csv").read_text().splitlines()) == 17
    assert settings_of(read_record(folder / "result.json", "result")).tensor_slices is None
    replay_here(monkeypatch)
    main(["reproduce", str(folder), "--keep", "again"])
    # Within rounding, since another processor may have stored the fixtures.
    for name in ("model.safetensors", "best/model.safetensors"):
        torch.testing.assert_close(load_file(Path("again", name)), load_file(folder / name))


def test_a_key_that_the_release_lacked_counts_once_it_is_set(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/68737ac", tmp_path / "study"))
    for metrics, is_current in (([], True), (["accuracy"], False)):
        study = as_it_was(metrics=metrics)
        saved = StudyState(study).saved_run(study.run("finished"))
        assert saved.is_up_to_date(saved.folder.result()) == is_current
