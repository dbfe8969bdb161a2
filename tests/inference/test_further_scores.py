"""`also_test_on`, the scores of the best and averaged weights, and warnings, in the report."""

import shutil

import pytest
from helpers import sharded_study, snakemake, train_here, write_study
from reported import change_record
from using_lab import CLASSES, CNN, MLP, scores, write_pictures

from everyrank import EveryrankError, load_study, load_tables
from everyrank.inference.scoring import also_test
from everyrank.report import plots
from everyrank.report.closing import closing_lines
from everyrank.report.comparison import comparisons_of
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.state import StudyState

TABLE = {"kind": "table", "source": "demo-table"}


def pictures_study(folder, **other):
    datasets = {
        "d": {"kind": "images", "source": write_pictures(folder / "own")},
        "other": {"kind": "images", "source": folder / "other"} | other,
    }
    for dataset in datasets.values():
        dataset["audit"] = {"world_size": 1, "workers": 0}
    return datasets, {"e": CNN | {"also_test_on": ["other"], "keep_best": True}}


def is_to_do(study):
    return StudyState(study).further_test(study.run("e"), "other") is None


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(plots, "embed", lambda *_: "")


def test_a_further_test_set_is_scored_with_the_runs_classes_and_goes_stale(tmp_path, no_figures):
    write_pictures(tmp_path / "other", CLASSES[1:], count=5, seed=3, scale=2)
    study = sharded_study(tmp_path, *pictures_study(tmp_path))
    run, result = study.run("e"), train_here(study)
    assert is_to_do(study)
    assert StudyResults.gather(study).awaited == ["the test on other for e/default"]
    also_test(study, run)
    assert not is_to_do(study)
    write_report(StudyResults.gather(study))
    tables = load_tables(study.layout.root)
    (row,) = tables["runs"].to_dict("records")
    assert (row["test_other_accuracy"], row["test_other_samples"]) == (1, 10)
    assert row["best_test_other_loss"] == pytest.approx(
        scores(run.folder, tmp_path / "other")["loss"]
    )
    assert "test_other_accuracy" in tables["summary"]["metric"].tolist()
    assert "test other accuracy" in study.layout.report.read_text()

    halved = load_study(write_study(tmp_path, *pictures_study(tmp_path, split={"test": 0.5})))
    assert is_to_do(halved)
    assert StudyResults.gather(halved).runs["e/default"]["metrics"] == result["metrics"]
    also_test(halved, run)
    assert StudyResults.gather(halved).runs["e/default"]["metrics"]["test_other_samples"] == 5
    shutil.move(tmp_path / "other/007", tmp_path / "other/dog")
    assert is_to_do(halved)
    with pytest.raises(EveryrankError, match="classes that the run does not have: 'dog'"):
        also_test(halved, run)


@pytest.mark.parametrize(
    ("name", "message"),
    [("othr", "did you mean 'other'"), ("d", "tested already"), ("sums", "sums is prompts")],
)
def test_a_test_set_that_cannot_serve_is_refused(tmp_path, name, message):
    datasets = {"d": TABLE, "other": TABLE, "sums": {"kind": "prompts", "source": "sums"}}
    with pytest.raises(EveryrankError, match=f"also_test_on.*{message}"):
        load_study(write_study(tmp_path, datasets, {"e": MLP | {"also_test_on": [name]}}))


@pytest.mark.long
def test_the_pipeline_scores_an_added_test_set_without_training_again(tmp_path):
    write_pictures(tmp_path / "other", CLASSES[1:], seed=3)
    datasets, experiments = pictures_study(tmp_path)
    before = sharded_study(tmp_path, datasets, {"e": experiments["e"] | {"also_test_on": []}})
    result = train_here(before)
    study = write_study(tmp_path, datasets, experiments)
    said = snakemake(study).stdout
    assert "test_other_accuracy 1.0000" in said
    assert StudyResults.gather(before).runs["e/default"]["time"] == result["time"]
    assert "Nothing to be done" in snakemake(study, "-n").stdout


def test_warnings_and_the_scores_of_other_weights_are_shown(tmp_path, no_figures):
    study = sharded_study(tmp_path, {"d": TABLE}, {"e": MLP | {"steps": 2}})
    metrics = train_here(study)["metrics"] | {"stopped_early": 1, "best_step": 1, "best_loss": 1.0}
    metrics |= {"best_test_accuracy": 0.625, "ema_test_accuracy": 0.375, "best_test_samples": 3}
    path = study.run("e").folder / "result.json"
    change_record(path, metrics=metrics, warnings=["its <accuracy> fell."])
    results = StudyResults.gather(study)
    write_report(results)
    page, tables = study.layout.report.read_text(), load_tables(study.layout.root)
    assert page.index("e/default: its &lt;accuracy&gt; fell.") < page.index('id="results"')
    assert 'class="verdict good"' not in page
    for words in ("best test accuracy", "ema test accuracy"):
        assert page.index(words) < page.index('id="runs"') < page.rindex(words)
    assert "stopped early" in page
    said = closing_lines(results)
    assert "best_test_accuracy 0.6250 (baseline 0.3333), ema_test_accuracy 0.3750" in said
    assert "stopped early at step 2" in said
    assert "warning: e/default: its <accuracy> fell." in said
    summary = tables["summary"].set_index("metric")["mean"]
    assert summary["best_test_accuracy"] == tables["runs"]["best_test_accuracy"][0] == 0.625
    assert {"stopped_early", "best_test_samples"}.isdisjoint(summary.index)


@pytest.mark.parametrize(
    ("keys", "hidden", "by"),
    [
        ({}, 1, "validation_loss"),
        ({"best_by": "validation_accuracy"}, 2, "best_validation_accuracy"),
        ({"best_by": "validation_cost", "best_is": "lowest"}, 3, "validation_cost"),
        ({"best_by": "ema_validation_accuracy", "ema": 0.9}, 2, "best_validation_accuracy"),
    ],
)
def test_swept_settings_are_chosen_by_best_by(tmp_path, keys, hidden, by):
    experiment = MLP | keys | {"variants": {"base": {}}, "sweep": {"model.hidden": [1, 2, 3]}}
    study, results = load_study(write_study(tmp_path, {"d": TABLE}, {"e": experiment})), {}
    for size, run in enumerate(study.runs, 1):
        metrics = {"validation_loss": size, "validation_accuracy": size, "validation_cost": -size}
        metrics |= dict.fromkeys(("best_validation_accuracy", "best_test_accuracy"), size == 2)
        results[run.label] = {"metrics": metrics, "checks": [], "environment": {}}
        results[run.label] |= {"resume_digest": size, "data_fingerprint": "f"}
        results[run.label]["settings"] = {"max_test_samples": None}
    (choice,) = comparisons_of(StudyResults(study, {}, {}, results, ""))["e"].choices
    assert (choice.group.swept["model.hidden"], choice.by) == (hidden, by)
