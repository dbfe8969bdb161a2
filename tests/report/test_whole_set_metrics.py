"""Metrics of the whole set, their intervals, and cross-validation from the study to the report."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    ROOT,
    audit,
    messages_of,
    on_ranks,
    result_of,
    sharded_study,
    train_here,
    write_study,
)
from scipy import stats
from sklearn import metrics as reference

from everyrank import ShardDataset, collate, load_model, load_study, load_tables
from everyrank.inference.predicting import predict
from everyrank.inference.scoring import evaluate
from everyrank.report.page import write_report
from everyrank.report.predictions import positives_by_threshold, prediction_panels
from everyrank.report.study_results import StudyResults
from everyrank.study.state import StudyState
from everyrank.train import scorers
from everyrank.train.held_out import HeldOut
from everyrank.utils.errors import StudyError
from everyrank.utils.metrics import direction, is_regression_scorer
from everyrank.utils.user_code import load_reference

MLP = {"task": "mlp", "dataset": "d", "steps": 6, "global_batch": 16, "micro_batch": 4}
MLP |= {"optimizer": {"lr": 0.03}, "parity_steps": 0, "evaluate_every": 3}
TASK = """
import torch
from everyrank import Mean, Predictions, Task

class Mine(Task):
    def build_model(self):
        return torch.nn.Linear(len(self.info["columns"]), 2)

    def loss(self, model, batch):
        return model(batch["features"]).square().sum()

    def evaluate(self, model, batch):
        logits, labels = model(batch["features"]), batch["label"]
        return {"loss": 0.0} | %s

    def summarise(self, results):
        return %s
"""


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(scorers, "RESAMPLES", 20)


def visits(folder, classes=("no", "yes"), **split):
    dice = np.random.RandomState(0)
    frame = pd.DataFrame({"x": dice.randn(150).round(3), "who": dice.randint(0, 40, 150)})
    frame["dose"] = 5 * frame.x + dice.randn(150)
    frame["label"] = pd.qcut(frame.x + dice.randn(150), len(classes), classes).astype(str)
    frame.loc[2, "x"] = np.nan  # A bad row, so that rows and keys differ.
    frame.to_csv(folder / "v.csv", index=False)
    dataset = {"kind": "table", "source": folder / "v.csv", "on_bad_file": "skip"}
    return frame, dataset | {"split": {"group_by": "who"} | split, "audit": {"workers": 0}}


def kept_predictions(run):
    return pd.read_csv(run.folder / "test_predictions.csv")


def custom_task(folder, returned, summary="results"):
    (folder / "mine.py").write_text(TASK % (returned, summary))
    return MLP | {"task": f"{folder}/mine.py:Mine"}


def test_a_classifiers_metrics_are_scikit_learns_on_its_kept_predictions(tmp_path):
    frame, dataset = visits(tmp_path, ("a", "b", "c"), validation=0.2)
    names = ["f1_macro", "roc_auc_ovr", "neg_log_loss"]
    experiment = MLP | {"metrics": names, "best_by": "validation_roc_auc_ovr"}
    study = sharded_study(tmp_path, {"d": dataset}, {"e": experiment})
    result, run = train_here(study), study.run("e")
    found, kept = result["metrics"], kept_predictions(run)
    chances = kept[[f"probability_{name}" for name in "abc"]]
    assert kept.label.tolist() == frame.label[kept.row - 1].tolist()
    assert kept.group.tolist() == frame.who[kept.row - 1].tolist()
    assert [found[f"test_{name}"] for name in names] == pytest.approx(
        [
            reference.f1_score(kept.label, kept.prediction, average="macro"),
            reference.roc_auc_score(kept.label, chances, multi_class="ovr"),
            -found["test_loss"],
        ]
    )
    best = max(e["validation_roc_auc_ovr"] for e in result["evaluations"])
    assert found["best_validation_roc_auc_ovr"] == best
    for name in ("accuracy", "f1_macro"):
        assert found[f"test_{name}_ci_low"] < found[f"test_{name}"] < found[f"test_{name}_ci_high"]
    again = evaluate(run.folder, str(tmp_path / "v.csv"), {}, "test")
    assert all(again[name] == found[f"test_{name}"] for name in (*names, "f1_macro_ci_low"))
    frame.drop(columns=["who", "label"]).to_csv(tmp_path / "new.csv", index=False)
    predict(run.folder, str(tmp_path / "new.csv"), tmp_path / "out.csv", {})
    predicted = pd.read_csv(tmp_path / "out.csv").set_index("row").loc[kept.row]
    np.testing.assert_allclose(predicted[chances.columns], chances, atol=1e-6)


def test_a_regressors_metrics_and_figures(tmp_path):
    dataset = visits(tmp_path)[1] | {"label": "dose", "label_type": "number", "ignore": ["label"]}
    experiment = MLP | {"metrics": ["neg_mean_absolute_error"]}
    study = sharded_study(tmp_path, {"d": dataset}, {"e": experiment})
    found, kept = train_here(study)["metrics"], kept_predictions(study.run("e"))
    errors = (kept.label - kept.prediction).abs()
    assert found["test_neg_mean_absolute_error"] == pytest.approx(-errors.mean())
    assert found["test_rmse_ci_low"] < found["test_rmse"] < found["test_rmse_ci_high"]
    figure, worst = prediction_panels([study.run("e").folder], {}, {})
    assert (figure.title, worst.rows[0]["row"]) == (
        "predicted against true",
        str(kept.row[errors.idxmax()]),
    )


def test_a_score_of_one_step_is_listed_for_every_setting_and_not_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr("everyrank.report.sections._MOST_NAMED", 1)
    sweep = MLP | {"evaluate_every": 0, "sweep": {"optimizer.lr": [0.001, 0.1]}}
    study = sharded_study(tmp_path, {"d": visits(tmp_path)[1]}, {"e": sweep})
    losses = [train_here(study, "e", run.name)["metrics"]["test_loss"] for run in study.runs]
    write_report(StudyResults.gather(study))
    page = study.layout.report.read_text()
    assert ("Plot: loss" in page, "Plot: test_loss" in page) == (True, False)
    listed = re.findall(r">([\d.]+)<", re.search(">test loss ↓</td>.*", page)[0])
    assert sorted(map(float, listed)) == pytest.approx(sorted(losses), abs=1e-3)


def test_an_undefined_metric_says_so_and_is_not_zero(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/train.csv").write_text("x,label\n" + "-1,0\n1,1\n" * 8)
    (tmp_path / "s/test.csv").write_text("x,label\n-1,0\n-2,0\n")
    (tmp_path / "s/validation.csv").write_text("x,label\n-3,0\n")
    names = ["roc_auc", "recall", "average_precision", "matthews_corrcoef"]
    experiment = MLP | {"metrics": names, "best_by": "validation_roc_auc"}
    study = sharded_study(
        tmp_path, {"d": {"kind": "table", "source": tmp_path / "s"}}, {"e": experiment}
    )
    result = train_here(study)
    assert "validation_roc_auc never had a value" in messages_of(result, "no_best")[0]
    for name in names:
        assert f"test_{name}" not in result["metrics"]
        assert any(
            line.startswith(f"test_{name} is undefined: ")
            for line in messages_of(result, "undefined_metric")
        )
    diverged = HeldOut([], [], np.array([0, 1]), np.full((2, 2), np.nan), ["a", "b"])
    assert scorers.scores(("f1",), diverged)["f1"] is None


def test_every_scorer_has_a_direction_and_a_kind():
    labels = np.array([0.5, 1.5, 2.25, 4])
    for name in reference.get_scorer_names():
        assert direction(f"test_{name}") == 1, name
        if is_regression_scorer(name):
            assert (
                scorers.scores((name,), HeldOut([], [], labels, labels + 1, []))[name] is not None
            )
    assert direction("test_mean_squared_error") == -1


def test_the_bootstrap_agrees_with_scipys_and_resamples_whole_groups(monkeypatch):
    monkeypatch.setattr(scorers, "RESAMPLES", 1000)
    is_right = np.random.RandomState(1).rand(80) < 0.7
    expected = stats.bootstrap([is_right], np.mean, method="percentile", random_state=0)

    def interval(groups):
        labels = np.repeat(is_right, 10) * 1
        held_out = HeldOut([], groups, labels, np.tile([0.0, 1], (800, 1)), ["a", "b"])
        return list(scorers.intervals((), held_out, {"accuracy": is_right.mean()}).values())

    by_group = interval([str(n // 10) for n in range(800)])
    assert by_group == pytest.approx(list(expected.confidence_interval), abs=0.015)
    assert np.ptp(interval([None] * 800)) == pytest.approx(np.ptp(by_group) / 10**0.5, rel=0.15)


def test_the_curves_agree_with_scikit_learns():
    dice = np.random.RandomState(0)
    labels, scores = dice.rand(200) < 0.3, dice.rand(200).round(1)
    true, false = positives_by_threshold(labels, scores)
    expected = reference.roc_curve(labels, scores, drop_intermediate=False)
    np.testing.assert_allclose([false / false[-1], true / true[-1]], np.array(expected)[:2, 1:])
    precision = reference.precision_recall_curve(labels, scores)[0]
    np.testing.assert_allclose(true / (true + false), precision[-2::-1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": ["f1_marco"]}, "did you mean 'f1_macro'"),
        ({"metrics": ["roc_auc"]}, "roc_auc does not go with 3 classes.*Choose roc_auc_ovr"),
        ({"metrics": ["r2"]}, "r2 is for a regressor, and this is a classifier"),
        ({"fold": 2}, "d has no fold 2"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, changes, message):
    dataset = visits(tmp_path, ("a", "b", "c"))[1]
    with pytest.raises(StudyError, match=message):
        train_here(sharded_study(tmp_path, {"d": dataset}, {"e": MLP | changes}))


@pytest.mark.parametrize(
    ("returned", "summary", "metrics", "message"),
    [
        ("{'f1': 'high'}", "results", [], "returned a str for the metric 'f1'"),
        ("{'m': Mean(logits, 2)}", "results", [], "Mean of several numbers for the metric 'm'"),
        ("{'each': logits.sum(0)}", "results", [], "the metric 'each' is a tensor of shape"),
        ("{'m': torch.ones(2 + labels.sum())}", "results", [], "returned 'm' in the shapes"),
        ("{}", "{'odd': {1}}", [], "the metric 'odd' cannot be stored"),
        ("{}", "results", ["f1"], "metrics needs each sample's prediction"),
        ("{'p': Predictions(labels[:1], logits)}", "results", ["f1"], "Give one label"),
        ("{'p': Predictions(labels + 1, logits)}", "results", ["f1"], "labels outside 0 to 1"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(tmp_path, returned, summary, metrics, message):
    experiment = custom_task(tmp_path, returned, summary) | {"metrics": metrics, "steps": 1}
    with pytest.raises(StudyError, match=message):
        train_here(sharded_study(tmp_path, {"d": visits(tmp_path)[1]}, {"e": experiment}))


def test_the_segmentation_examples_mean_iou_is_scikit_learns(tmp_path):
    example = f"{ROOT}/examples/segmentation.py"
    load_reference(f"{example}:draw_pairs")(tmp_path / "pairs", 30)
    dataset = {"kind": f"{example}:Pairs", "source": tmp_path / "pairs"}
    study = sharded_study(tmp_path, {"d": dataset}, {"e": MLP | {"task": f"{example}:Segment"}})
    result, run = train_here(study), study.run("e")
    batch = collate(list(ShardDataset(study.data_of(run) / "test")))
    with torch.no_grad():
        found = load_model(run.folder)(batch["image"].permute(0, 3, 1, 2) / 255 - 0.5) > 0
    expected = reference.jaccard_score(batch["mask"].flatten(), found.flatten(), average="macro")
    assert found.any() and result["metrics"]["test_mean_iou"] == pytest.approx(expected)
    (panel,) = prediction_panels([run.folder], result["evaluations"][-1], {})
    assert panel.title == "confusion matrix"


def test_cross_validation_from_the_study_to_the_report(tmp_path):
    frame, dataset = visits(tmp_path, ("=no", "yes"), folds=3, stratify=True)
    experiment = MLP | {"metrics": ["roc_auc"], "variants": {"base": {}, "slow": {"steps": 1}}}
    study = sharded_study(tmp_path, {"d": dataset}, {"e": experiment})
    audit(study, "d")
    results = [train_here(study, "e", run.name) for run in study.runs]
    assert [run.name for run in study.runs[2:4]] == ["fold-3", "variant-slow__fold-1"]
    rows = pd.concat(map(kept_predictions, study.runs[:3])).row
    assert sorted(rows) == [row for row in frame.index + 1 if row != 3]
    write_report(StudyResults.gather(study))
    tables, page = load_tables(study.layout.root), study.layout.report.read_text()
    assert tables["runs"].fold.tolist() == [1, 2, 3] * 2
    mean = np.mean([result["metrics"]["test_roc_auc"] for result in results[:3]])
    for table in (tables["summary"], tables["comparison"]):
        row = table[(table.metric == "test_roc_auc") & (table.variant == "base")].iloc[0]
        assert (row["n"], row["mean"]) == (3, pytest.approx(mean))
    wanted = ("ROC curve", "confusion matrix", "Nadeau", "groups_apart", "its 3 finished folds")
    assert all(text in page for text in wanted) and "&#39;=no" not in page
    assert "| variant | folds |" in (study.layout.tables / "intervals-e.md").read_text()

    moved = shutil.copytree(study.layout.root, tmp_path / "moved")
    scores = evaluate(moved / "runs/e/fold-2", str(tmp_path / "v.csv"), {})
    assert (scores["roc_auc"], scores["trained_on"]) == (results[1]["metrics"]["test_roc_auc"], 0)
    (study.layout.data("d") / "fold-2/test/index.npy").write_bytes(b"")
    assert StudyState(study).audit("d") is None


def test_a_warm_start_never_crosses_folds(tmp_path):
    datasets = {"d": visits(tmp_path, folds=3)[1]}
    experiments = {"a": MLP, "b": MLP | {"init_from": "a"}}
    study = load_study(write_study(tmp_path, datasets, experiments))
    assert [study.starting_run(run).name for run in study.runs_of("b")] == list(
        study.experiments["b"]
    )
    with pytest.raises(StudyError, match="a/fold-1 is of another fold"):
        load_study(
            write_study(tmp_path, datasets, experiments | {"b": MLP | {"init_from": "a/fold-1"}})
        )


@pytest.mark.slow
def test_metrics_and_predictions_are_the_same_on_any_number_of_ranks(tmp_path):
    returned = (
        "{'p': Predictions(labels, logits), 'f': logits.sum(0), 'n': labels.bincount(minlength=2)}"
    )
    summary = "results | {name: results[name].tolist() for name in 'fn'}"
    ways = {"mlp": MLP, "mine": custom_task(tmp_path, returned, summary)}
    ways["sharded"] = MLP | {"shard_weights": True}
    experiments = {
        f"{name}{size}": way | {"metrics": ["roc_auc"], "fold": 2, "world_size": size}
        for name, way in ways.items()
        for size in (1, 3)
    }
    study = sharded_study(tmp_path, {"d": visits(tmp_path, folds=3)[1]}, experiments)
    for size in (1, 3):
        on_ranks(size, study, "d", *(f"{name}{size}" for name in ways))
    assert all(c["passed"] for c in json.loads(study.layout.audit("d").read_text())["checks"])
    for name in ways:
        one, three = (result_of(study, f"{name}{size}") for size in (1, 3))
        assert one["evaluations"] == three["evaluations"]
        assert one["metrics"]["test_roc_auc_ci_low"] == three["metrics"]["test_roc_auc_ci_low"]
        assert kept_predictions(study.run(f"{name}1")).equals(
            kept_predictions(study.run(f"{name}3"))
        )
