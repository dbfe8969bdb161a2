"""With default settings, a run reports the number that a careful researcher would."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import codes_in, messages_of, shard, sharded_study, train_here
from lm_lab import lm_model
from sklearn import metrics as reference
from sklearn.datasets import load_wine
from sklearn.dummy import DummyClassifier, DummyRegressor

from everyrank import EveryrankError, ShardDataset, load_model, load_tables
from everyrank.core.metrics import Mean, averages
from everyrank.data.audit.job import audit_dataset
from everyrank.report import plots, previews
from everyrank.report.closing import closing_lines
from everyrank.report.comparison import comparisons_of
from everyrank.report.methods import methods
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.state import StudyState
from everyrank.tasks.loading import load_task

MLP = {"task": "mlp", "dataset": "d", "steps": 20, "global_batch": 32, "micro_batch": 32}
MLP |= {"optimizer": {"name": "adam", "lr": 0.03}, "parity_steps": 0}


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("everyrank.train.scorers.RESAMPLES", 20)


def rows_of(count, seed=0, names=(0, 1), share=0.5, is_noise=False):
    dice = np.random.RandomState(seed)
    inputs = dice.randn(count, 4).round(6)
    signal = dice.rand(count) if is_noise else inputs[:, 0] + dice.randn(count) / 2
    labels = np.array(names)[(signal > np.quantile(signal, 1 - share)).astype(int)]
    return pd.DataFrame(inputs, columns=list("abcd")).assign(label=labels)


def table(folder, settings=None, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in files.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return {"kind": "table", "source": folder} | (settings or {})


def report_of(study, monkeypatch):
    monkeypatch.setattr(plots, "embed", lambda *_: "")
    write_report(StudyResults.gather(study))
    return study.layout.report.read_text(), load_tables(study.layout.root)


@pytest.mark.parametrize("is_published", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_other_test_labels_change_no_weight_and_no_winner(tmp_path, is_published, seed):
    sweep = {"sweep": {"optimizer.lr": [0.001, 0.3]}, "early_stopping": {"patience": 2}}
    experiment = MLP | sweep | {"evaluate_every": 2, "metrics": ["f1"], "best_by": "validation_f1"}
    rows, outcomes = rows_of(150, seed, ("cat", "dog")), []
    tested = np.arange(150) >= 120
    for name in ("true", "other"):
        files = {"train": rows[~tested], "test": rows[tested]} if is_published else {"all": rows}
        dataset = table(tmp_path / name / "source", **files)
        study = sharded_study(tmp_path / name, {"d": dataset}, {"e": experiment})
        results = [train_here(study, run=run.name) for run in study.runs]
        (winner,) = comparisons_of(StudyResults.gather(study))["e"].choices
        outcomes.append([winner.group.swept, *(result["weights_sha256"] for result in results)])
        keys = ShardDataset(study.layout.data("d") / "test").index["key"]
        tested = tested if is_published else np.isin(np.arange(150), keys)
        flipped = rows["label"].map({"cat": "dog", "dog": "cat"})
        rows = rows.assign(label=flipped.where(tested, rows["label"]))
    assert outcomes[0] == outcomes[1]


def test_only_a_run_that_chooses_gives_up_training_samples(tmp_path, monkeypatch):
    sweeps = {"seeds": {"seed": [0]}, "rates": {"optimizer.lr": [1e-6, 0.03]}}
    experiments = {name: MLP | {"sweep": sweep} for name, sweep in sweeps.items()}
    study = sharded_study(tmp_path, {"d": table(tmp_path / "s", all=rows_of(200))}, experiments)
    results = [train_here(study, run.experiment, run.name) for run in study.runs]
    assert [result["ledger"][0]["expected"] for result in results] == [160, 144, 144]
    page, tables = report_of(study, monkeypatch)
    winners = tables["comparison"][["experiment", "selected", "selected_on"]].drop_duplicates()
    assert winners.values.tolist() == [["rates", "optimizer.lr=0.03", "validation_loss"]]
    for text in (page, closing_lines(StudyResults.gather(study))):
        assert "optimizer.lr=0.03 is best by validation loss" in text


def test_choosing_with_too_few_samples_or_by_the_test_split_is_refused(tmp_path):
    few = {"d": table(tmp_path / "s", all=rows_of(8))}
    with pytest.raises(EveryrankError, match="too few samples, or groups, to cut a validation"):
        train_here(sharded_study(tmp_path, few, {"e": MLP | {"keep_best": True}}))
    with pytest.raises(EveryrankError, match="Choose by validation_loss"):
        sharded_study(tmp_path, few, {"e": MLP | {"best_by": "test_loss"}})


def test_after_early_stopping_the_predictions_are_of_the_leading_weights(tmp_path):
    rows = rows_of(200, is_noise=True)
    stops = MLP | {"early_stopping": {"patience": 3}, "evaluate_every": 2, "steps": 60}
    study = sharded_study(tmp_path, {"d": table(tmp_path / "s", all=rows)}, {"e": stops})
    metrics, folder = train_here(study)["metrics"], study.run("e").folder
    assert metrics["best_step"] < metrics["steps"]
    written = pd.read_csv(folder / "test_predictions.csv")
    inputs = torch.tensor(rows.iloc[written["row"] - 1, :4].values, dtype=torch.float32)
    expected = load_model(folder)(inputs).sigmoid()[:, 0].tolist()
    assert written["probability_1"].tolist() == pytest.approx(expected, abs=1e-5)
    assert metrics["test_loss"] == pytest.approx(reference.log_loss(written["label"], expected))


def test_repeated_rows_stay_together_and_coarse_rows_stay_apart(tmp_path):
    repeated = pd.concat([rows_of(40)] * 5)
    _, splits = shard(tmp_path / "fine", **table(tmp_path / "fine/s", all=repeated))
    train, test = ({s["features"].tobytes() for s in splits[name]} for name in ("train", "test"))
    assert train.isdisjoint(test)
    coarse = (rows_of(1000) > 0).astype(int)
    files = {"train": coarse[:800], "test": coarse[800:]}
    record, _ = shard(tmp_path / "coarse", **table(tmp_path / "coarse/s", **files))
    assert (record["splits"], record["findings"]) == ({"train": 800, "test": 200}, [])


def test_the_copies_of_an_oversampled_class_stay_together(tmp_path):
    rows = people(1000, 0).assign(bmi=lambda rows: rows["bmi"] % 4, label=np.arange(1000) < 100)
    more = pd.concat([rows, *[rows[:100]] * 8])
    for name, frame, stay_together in (("plain", rows, False), ("more", more, True)):
        _, splits = shard(tmp_path / name, **table(tmp_path / name / "s", all=frame))
        train, test = ({s["features"].tobytes() for s in splits[n]} for n in ("train", "test"))
        assert train.isdisjoint(test) == stay_together


def people(count, seed):
    dice, ranges = np.random.RandomState(seed), {"age": 50, "sex": 2, "bmi": 17, "kids": 2}
    return pd.DataFrame(
        {n: dice.randint(top, size=count) for n, top in (ranges | {"label": 2}).items()}
    )


def test_copies_are_found_where_chance_explains_many_equal_rows(tmp_path):
    rows = people(2000, 0)
    for name, test, is_copy in (("copied", rows[-400:], True), ("others", people(400, 1), False)):
        record, _ = shard(tmp_path / name, **table(tmp_path / name / "s", train=rows, test=test))
        assert (record["dropped"] >= 400, bool(record["findings"])) == (is_copy, is_copy)
    _, splits = shard(tmp_path, **table(tmp_path / "s", all=pd.concat([rows[:1000]] * 4)))
    train, test = ({s["features"].tobytes() for s in splits[name]} for name in ("train", "test"))
    assert train.isdisjoint(test)


@pytest.mark.parametrize(("columns", "levels"), [(8, 2), (5, 5), (2, 12)])
@pytest.mark.parametrize("form", ["one-hot", "also as another code"])
def test_columns_that_say_one_thing_make_no_copies(tmp_path, columns, levels, form):
    dice = np.random.RandomState(columns)
    rows = pd.DataFrame(dice.randint(levels, size=(1500, columns))).add_prefix("q")
    if form == "one-hot":
        rows = pd.get_dummies(rows.astype(str), dtype=int)
    else:
        rows = rows.join((100 - 7 * rows).add_suffix("_code"))
    rows["label"] = dice.randint(2, size=1500)
    record, _ = shard(tmp_path, **table(tmp_path / "s", train=rows[:1000], test=rows[1000:]))
    assert (record["splits"], record["findings"]) == ({"train": 1000, "test": 500}, [])


def test_a_sources_only_held_out_part_does_not_choose(tmp_path, monkeypatch):
    rows, hashes = rows_of(150), []
    for name, held_out in (("true", rows[120:]), ("other", rows[120:].assign(label=[0, 1] * 15))):
        dataset = table(tmp_path / name / "source", train=rows[:120], val=held_out)
        stops = MLP | {"early_stopping": {"patience": 2}, "evaluate_every": 2}
        study = sharded_study(tmp_path / name, {"d": dataset}, {"e": stops, "plain": MLP})
        result = train_here(study)
        assert [result["metrics"][f"{n}_samples"] for n in ("validation", "test")] == [12, 30]
        hashes.append(result["weights_sha256"])
    assert hashes[0] == hashes[1]
    audit = audit_dataset(study.datasets["d"], study.layout.data("d"))[0]
    assert all(check["passed"] for check in audit["checks"])
    assert "validation part is the test split" in report_of(study, monkeypatch)[0]
    assert train_here(study, "plain")["metrics"]["validation_samples"] == 30
    assert "validation_accuracy" in closing_lines(StudyResults.gather(study))


def test_mlp_learns_a_small_table_with_its_defaults(tmp_path):
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "label"})
    experiments = {"e": {"task": "mlp", "dataset": "d"}}
    study = sharded_study(tmp_path, {"d": table(tmp_path / "s", all=wine)}, experiments)
    assert train_here(study)["metrics"]["test_accuracy"] > 0.9


def test_training_copies_of_published_test_rows_are_dropped_and_counted(tmp_path):
    rows = rows_of(120)
    settings = {"split": {"validation": 0.1}}
    record, _ = shard(tmp_path, **table(tmp_path / "s", settings, train=rows, test=rows[100:]))
    assert record["splits"] == {"train": 90, "validation": 10, "test": 20}
    assert (record["dropped"], codes_in(record)) == (20, ["published_overlap"])


def test_scores_leave_out_what_any_earlier_run_trained_on(tmp_path):
    rows, more = rows_of(1000, is_noise=True), rows_of(100, 1)
    datasets = {
        "first": table(tmp_path / "s", all=rows),
        "between": table(tmp_path / "other", all=more),
        "d": table(tmp_path / "s", {"split": {"seed": 1}}),
        "copy": table(tmp_path / "copy", train=more, test=rows[:10]),
    }
    experiments = {
        "a": MLP | {"dataset": "first"},
        "b": MLP | {"dataset": "between", "init_from": "a"},
        "e": MLP | {"init_from": "b"},
        "too_few": MLP | {"dataset": "copy", "init_from": "e"},
    }
    study = sharded_study(tmp_path, datasets, experiments)
    result = [train_here(study, name) for name in "abe"][-1]
    trained, tested = (
        set(ShardDataset(study.layout.data(name) / split).index["key"].tolist())
        for name, split in (("first", "train"), ("d", "test"))
    )
    scored = pd.read_csv(study.run("e").folder / "test_predictions.csv")["row"] - 1
    assert set(scored) == tested - trained
    assert result["metrics"]["test_trained_on"] == len(tested & trained) > 100
    assert messages_of(result, "trained_on_left_out")[0].startswith("a/default trained on")
    with pytest.raises(EveryrankError, match=r"e/default and a/default trained on .* too few"):
        train_here(study, "too_few")


def test_one_dataset_of_a_mixture_does_not_train_on_anothers_test_samples(tmp_path):
    rows = rows_of(200)
    datasets = {
        "d": table(tmp_path / "d", train=rows[:100], test=rows[100:]),
        "more": table(tmp_path / "more", {"split": {"test": 0}}, all=rows[150:]),
    }
    study = sharded_study(tmp_path, datasets, {"e": MLP | {"dataset": {"d": 2, "more": 1}}})
    metrics = train_here(study)["metrics"]
    assert (metrics["test_samples"], metrics["whole_test_samples"]) == (50, 100)


def test_baselines_are_those_of_scikit_learn(tmp_path):
    classes, numbers = rows_of(300, share=0.3), rows_of(300).eval("label = 5 + a * 3 + b")
    datasets = {
        name: table(tmp_path / name, settings, train=rows[:200], test=rows[200:])
        for name, rows, settings in (("d", classes, {}), ("n", numbers, {"label_type": "number"}))
    }
    study = sharded_study(tmp_path, datasets, {"e": MLP, "n": MLP | {"dataset": "n"}})
    found, dummy = (
        train_here(study)["metrics"],
        DummyClassifier().fit(classes[:200], classes["label"][:200]),
    )
    tested = classes[200:]
    assert found["baseline_accuracy"] == dummy.score(tested, tested["label"])
    loss = reference.log_loss(tested["label"], dummy.predict_proba(tested))
    assert found["baseline_loss"] == pytest.approx(loss)
    found, tested = train_here(study, "n")["metrics"], numbers[200:]
    mean = DummyRegressor().fit(numbers[:200], numbers["label"][:200]).predict(tested)
    rmse = reference.root_mean_squared_error(tested["label"], mean)
    assert found["baseline_rmse"] == pytest.approx(rmse)
    assert found["baseline_r2"] == pytest.approx(reference.r2_score(tested["label"], mean))


def test_the_baseline_of_f1_is_what_guessing_would_score(tmp_path):
    rows = rows_of(400, share=0.3)
    dataset = table(tmp_path / "s", train=rows[:200], test=rows[200:])
    study = sharded_study(tmp_path, {"d": dataset}, {"e": MLP | {"metrics": ["f1"]}})
    found = train_here(study)["metrics"]
    written = pd.read_csv(study.run("e").folder / "test_predictions.csv")
    shares = written[["label", "prediction"]].mean()
    assert found["baseline_f1"] == pytest.approx(2 * shares.prod() / shares.sum(), abs=0.02)


def test_a_language_models_baseline_is_the_unigram_model(tmp_path):
    (tmp_path / "s").mkdir()
    for split, text in (("train", "aaaaaaab"), ("test", "aabc")):
        (tmp_path / f"s/{split}.jsonl").write_text(json.dumps({"text": text}))
    experiment = {"task": "lm", "dataset": "d", "model": lm_model(), "steps": 1, "parity_steps": 0}
    dataset = {"kind": "text", "source": tmp_path / "s"}
    metrics = train_here(sharded_study(tmp_path, {"d": dataset}, {"e": experiment}))["metrics"]
    # A first letter is no target. One is added to the counts of a, b, c and the text's end.
    expected = -np.log(np.array([7, 2, 1, 2]) / 12).mean()
    assert metrics["baseline_loss"] == pytest.approx(expected)


def test_a_run_that_does_not_beat_its_baseline_is_amber_unless_allowed(tmp_path, monkeypatch):
    rows = rows_of(200, share=0.3)
    files = {"train": rows[:150], "test": rows[150:].assign(a=lambda own: -own["a"])}
    datasets = {"d": table(tmp_path / "s", **files)}
    study = sharded_study(tmp_path, datasets, {"e": MLP})
    assert codes_in(train_here(study)) == ["below_baseline"]
    StudyResults.gather(study).gate()
    page, tables = report_of(study, monkeypatch)
    assert "trivial predictor</td>" in page
    assert tables["findings"][["code", "allowed"]].values.tolist() == [["below_baseline", False]]
    assert "Warning:" in page
    study = sharded_study(tmp_path, datasets, {"e": MLP | {"allow": ["below_baseline"]}})
    page, tables = report_of(study, monkeypatch)
    assert ("Warning:" in page, "Allowed:" in page) == (False, True)


def test_only_a_guess_can_be_allowed(tmp_path):
    with pytest.raises(EveryrankError, match="'too_few_unseen' is no guess"):
        sharded_study(tmp_path, {}, {"e": MLP | {"allow": ["too_few_unseen"]}})


@pytest.mark.parametrize(
    ("names", "given", "positive"),
    [
        (("normal", "fraud"), None, "fraud"),
        (("normal", "fraud"), "normal", "normal"),
        ((1, 0), None, "1"),
        ((1, 0), 0, "0"),
        (("Yes", "No"), None, "Yes"),
        ((2, 1), None, "1"),
    ],
)
def test_the_positive_class(tmp_path, names, given, positive):
    rows, scorers = rows_of(300, names=names, share=0.25), ["f1", "recall", "average_precision"]
    dataset = table(tmp_path / "s", {"positive": given}, all=rows)
    study = sharded_study(tmp_path, {"d": dataset}, {"e": MLP | {"metrics": scorers}})
    result = train_here(study)
    written = pd.DataFrame(csv.DictReader((study.run("e").folder / "test_predictions.csv").open()))
    true, predicted = written["label"] == positive, written["prediction"] == positive
    expected = [reference.f1_score(true, predicted), reference.recall_score(true, predicted)]
    chances = written[f"probability_{positive}"].astype(float)
    expected.append(reference.average_precision_score(true, chances))
    assert [result["metrics"][f"test_{name}"] for name in scorers] == pytest.approx(expected)
    assert result["positive_class"] == positive


def test_a_positive_class_that_is_none_is_refused(tmp_path):
    with pytest.raises(EveryrankError, match="positive: 'frd' has to be one of two classes"):
        shard(tmp_path, **table(tmp_path / "s", {"positive": "frd"}, all=rows_of(30)))


def test_scorers_know_a_class_that_the_test_split_lacks(tmp_path):
    rows = rows_of(120)
    files = {"train": pd.concat([rows[:80], rows[80:90].assign(label=2)]), "test": rows[90:]}
    experiment = MLP | {"metrics": ["neg_log_loss"]}
    study = sharded_study(tmp_path, {"d": table(tmp_path / "s", **files)}, {"e": experiment})
    metrics = train_here(study)["metrics"]
    assert metrics["test_neg_log_loss"] == pytest.approx(-metrics["test_loss"])


def test_a_mean_of_nothing_is_empty():
    assert averages({"none": Mean(0, 0), "some": Mean(0, 2)}) == {"none": None, "some": 0}


def test_mlp_learns_what_no_line_separates(tmp_path):
    rows = rows_of(400).eval("label = (a * b > 0) * 1")
    experiment = MLP | {"steps": 100}
    study = sharded_study(tmp_path, {"d": table(tmp_path / "s", all=rows)}, {"e": experiment})
    assert train_here(study)["metrics"]["test_accuracy"] > 0.85


OWN = """
import torch
from everyrank import Panel, Task
from torch.nn.functional import cross_entropy

class Own(Task):
    def build_model(self):
        return torch.nn.Linear(4, 2)

    def loss(self, model, batch):
        return cross_entropy(model(batch["features"]), batch["label"], reduction="sum")

    def build_optimizer(self, groups):
        return torch.optim.RMSprop(groups, momentum=0.5)

    @staticmethod
    def panels(run):
        return [Panel("drawn", rows=[{"value": torch.rand(()).item()}])]
"""


def test_panels_are_seeded_and_the_methods_name_the_optimizer_that_ran(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    experiment = MLP | {"task": f"{tmp_path}/own.py:Own"}
    study = sharded_study(
        tmp_path, {"d": table(tmp_path / "s", all=rows_of(50))}, {"e": experiment}
    )
    train_here(study)
    results = StudyResults.gather(study)
    first, second = (previews.panels_of_run(results, study.run("e"))[0].rows for _ in range(2))
    assert first == second
    assert "with RMSprop (lr=0.03, momentum=0.5" in methods(results, "e", None)


def test_an_answer_has_room_for_its_reference_and_cut_answers_are_counted(tmp_path):
    lines = [json.dumps({"question": f"Say {n}", "answer": f"{n}" * 30}) for n in range(10)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    model = lm_model(max_new_tokens=2, max_seq_len=64)
    experiment = {"task": "lm", "dataset": "d", "model": model, "steps": 1, "parity_steps": 0}
    dataset = {"kind": "prompts", "source": tmp_path / "prompts.jsonl"}
    result = train_here(sharded_study(tmp_path, {"d": dataset}, {"e": experiment}))
    assert all(len(e["completion"]) > 2 for e in result["evaluations"][-1]["test_examples"])
    assert result["metrics"]["test_cut_off"] == 1
    assert "answers_cut_off" in codes_in(result)


BY_TOKENS = """
    def count(self, batch, rows):
        return 20 * rows

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch), "exact_match": len(batch["label"])}
"""


def test_a_bare_sum_whose_divisor_is_in_doubt_stops_the_run(tmp_path):
    datasets = {"d": table(tmp_path / "s", all=rows_of(50))}
    (tmp_path / "bare.py").write_text(OWN + BY_TOKENS)
    with pytest.raises(EveryrankError, match=r"exact_match would be divided(?s:.*)bare_sum"):
        train_here(
            sharded_study(tmp_path, datasets, {"e": MLP | {"task": f"{tmp_path}/bare.py:Own"}})
        )
    said = BY_TOKENS.replace('len(batch["label"])', 'Mean(*[len(batch["label"])] * 2)')
    (tmp_path / "said.py").write_text("from everyrank import Mean" + OWN + said)
    study = sharded_study(tmp_path, datasets, {"e": MLP | {"task": f"{tmp_path}/said.py:Own"}})
    assert train_here(study)["metrics"]["test_exact_match"] == 1


def test_unfit_labels_stop_a_classifier_of_ones_own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    datasets = {"d": table(tmp_path / "s", all=rows_of(50, names=("cat", "Cat")))}
    study = sharded_study(tmp_path, datasets, {"e": MLP | {"task": f"{tmp_path}/own.py:Own"}})
    with pytest.raises(EveryrankError, match="a classifier cannot be trained on these labels"):
        train_here(study)


def test_starting_from_a_run_without_a_record_of_its_samples_is_amber(tmp_path):
    datasets = {"d": table(tmp_path / "s", all=rows_of(50))}
    train_here(study := sharded_study(tmp_path, datasets, {"e": MLP}))
    (study.run("e").folder / "trained_on.npz").unlink()
    later = sharded_study(
        tmp_path / "later", datasets, {"e": MLP | {"init_from": study.run("e").folder}}
    )
    assert "training_unknown" in codes_in(train_here(later))


def test_copies_that_the_study_lets_cross_the_split_are_amber(tmp_path):
    settings = {"split": {"keep_duplicates_together": False}}
    record, _ = shard(tmp_path, **table(tmp_path / "s", settings, all=pd.concat([rows_of(40)] * 5)))
    assert codes_in(record) == ["in_training_too"]


def test_groups_that_differ_in_case_are_one(tmp_path):
    rows = rows_of(100).assign(who=[f"{'Pp'[n % 2]}{n // 2 % 10}" for n in range(100)])
    record, splits = shard(
        tmp_path, **table(tmp_path / "s", {"split": {"group_by": "who"}}, all=rows)
    )
    train, test = ({s["__group__"].lower() for s in splits[name]} for name in ("train", "test"))
    assert train.isdisjoint(test)
    assert codes_in(record) == ["groups_joined"]


def test_the_slices_follow_from_the_model_and_not_from_the_ranks(tmp_path):
    sweep = {"sweep": {"tensor_parallel": [1, 2, 4]}}
    study = sharded_study(
        tmp_path, {"d": table(tmp_path / "s", all=rows_of(50))}, {"e": MLP | sweep}
    )
    assert [load_task(run.settings, {}).slice_count() for run in study.runs] == [8, 8, 8]
    assert len({StudyState(study).provenance(run).resume_digest for run in study.runs}) == 1
