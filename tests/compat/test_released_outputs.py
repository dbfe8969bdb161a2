"""What each release has stored opens in this one. tests/released/store.py wrote the files."""

import json
import pkgutil
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checks_of, steps_of, train_here
from safetensors.torch import load_file

from everyrank import ShardDataset, load_study, load_tables
from everyrank.cli import main
from everyrank.data.shards.manifest import recorded_shards
from everyrank.data.shards.zstd import size_and_xxh128
from everyrank.data.sources.table.settings import Table
from everyrank.report.evidence import Evidence
from everyrank.report.page import write_report
from everyrank.study.jobs import shard_dataset
from everyrank.study.keeping import outdated_work
from everyrank.study.state import StudyState
from everyrank.tasks.mlp.settings import Mlp
from everyrank.utils.corrections import Correction
from everyrank.utils.storage import read_record


@pytest.fixture(params=["7ebf85f", "68737ac"])
def study(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / request.param, tmp_path / "study"))
    return load_study("study.yaml")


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


def test_its_finished_run_is_kept_and_its_checkpoint_is_trained_on(study, capsys):
    finished = json.loads((study.run("finished").folder / "result.json").read_text())
    main(["keep", "study.yaml"])
    said = capsys.readouterr().out
    if "code" in finished:
        assert "Nothing to keep" in said
    else:
        assert said.count("\n  - ") == said.count("\n  - the code of everyrank") == 2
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

    write_report(Evidence.gather(study))
    tables = load_tables()
    assert tables["runs"]["status"].tolist() == ["finished", "finished"]
    assert tables["ranks"].groupby("experiment")["samples"].sum().tolist() == [52, 52]


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/68737ac", tmp_path / "study"))
    return lambda **changes: StudyState(load_study("study.yaml", overrides=changes))


def finished_with(upgraded, **settings):
    state = upgraded(experiments={"finished": settings})
    return state.result(state.study.run("finished"))


def test_an_upgrade_leaves_shards_audits_and_runs_up_to_date(upgraded):
    state = upgraded()
    for name in ("rows", "images", "songs"):
        assert state.dataset(name)
        assert state.audit(name)
    assert finished_with(upgraded)["kept"] == []


def test_changes_after_an_upgrade_still_count(upgraded):
    assert finished_with(upgraded, seed=1) is None
    assert upgraded(datasets={"rows": {"shard_samples": 9}}).dataset("rows") is None
    assert upgraded(datasets={"rows": {"audit": {"batch": 9}}}).audit("rows") is None
    Path("sources/songs/0.mid").unlink()
    assert upgraded().dataset("songs") is None


def test_a_key_that_the_release_lacked_counts_once_it_is_set(upgraded):
    assert finished_with(upgraded, metrics=[]) is not None
    assert finished_with(upgraded, metrics=["accuracy"]) is None


def test_what_the_release_was_told_to_keep_stays_kept(upgraded):
    shutil.copy(
        ROOT / "tests/released/kept_68737ac.json", "results/runs/finished/default/kept.json"
    )
    assert finished_with(upgraded, clip_norm=99)["kept"][0]["changes"] == [
        "clip_norm: None then, 99.0 now"
    ]
    assert finished_with(upgraded, clip_norm=98) is None


def test_a_correction_redoes_only_what_it_affects_and_says_why(upgraded, monkeypatch):
    def with_correction(affects):
        monkeypatch.setattr(Mlp, "corrections", (Correction("planted", "it was wrong", affects),))
        return upgraded()

    with_correction(lambda stored: stored.record["settings"]["model"]["hidden"] != 4)
    assert finished_with(upgraded) is not None
    state = with_correction(lambda stored: "classes" in stored.dataset["info"])
    assert finished_with(upgraded) is None
    for run in state.study.runs:
        assert outdated_work(state, run).changes == ["a correction in everyrank: it was wrong"]
    assert train_here(state.study, "unfinished")["resumed_from_step"] == 0
    assert upgraded().result(state.study.run("unfinished")), "the new result has the correction"


def test_a_correction_of_a_reader_has_its_shards_written_again_once(upgraded, monkeypatch):
    monkeypatch.setattr(Table, "corrections", (Correction("planted", "misread", lambda _: True),))
    assert (upgraded().dataset("rows"), bool(upgraded().dataset("images"))) == (None, True)
    shard_dataset(upgraded().study, "rows")
    assert finished_with(upgraded) is not None, "the samples are the same, so the run stays"


@pytest.mark.parametrize(
    "name",
    [
        "errors:reported",
        "exact:GradientSum",
        "exact:StepPlan",
        "exact.steps:Steps",
        "launch.rank:restart_pinned",
        "panels:Panel",
        "pipeline:Planner",
        "shards.rows:Packed",
        "sources.downloads:fetch",
        "sources.images.settings:Images",
        "tasks.base:Excerpt",
        "training.job:Job",
    ],
)
def test_released_module_names_give_todays_objects(name):
    found = pkgutil.resolve_name(f"everyrank.{name}")
    assert getattr(sys.modules[found.__module__], found.__name__) is found
