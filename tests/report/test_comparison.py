"""The comparison's statistics and its tables for a paper, on results with chosen scores."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import run, write_study
from scipy import stats

from everyrank import load_study
from everyrank.report import conclusions
from everyrank.report.comparison import comparisons_of
from everyrank.report.scoreboard import PaperTable
from everyrank.report.significance import Repeat, holm, spread
from everyrank.report.study_results import StudyResults
from everyrank.report.summary import summary_rows

ACCURACY = {
    "base": [0.70, 0.80, 0.75, 0.72],
    "up": [0.73, 0.82, 0.79, 0.742],
    "same": [0.72, 0.77, 0.76, 0.732],
    "down": [0.60, 0.68, 0.66, 0.63],
}


def compare(tmp_path, names, sweep, scores, change=lambda run, result: result, datasets=None):
    """`scores` gives a run's metrics, or None for a run that has not finished."""
    variants = {name: {"model.hidden": size} for size, name in enumerate(names, 1)}
    experiment = {"task": "mlp", "dataset": "d", "variants": variants, "sweep": sweep}
    datasets = datasets or {"d": {"kind": "table", "source": "demo-table"}}
    study = load_study(write_study(tmp_path, datasets, {"e": experiment}))
    facts = {"checks": [], "environment": {}, "data_fingerprint": "f"}
    facts["settings"] = {"max_test_samples": None}
    results = {
        run.label: change(run, facts | {"metrics": scores(run), "resume_digest": run.label})
        for run in study.runs
        if scores(run)
    }
    return comparisons_of(StudyResults(study, {}, {}, results, ""))["e"]


def by_seed(tmp_path, values, metric="test_accuracy", **more):
    def scores(run):
        value = values[run.variant][run.settings.seed]
        return None if value is None else {metric: value, "test_samples": 9, "samples_per_s": 1}

    seeds = list(range(len(next(iter(values.values())))))
    return compare(tmp_path, values, {"seed": seeds}, scores, **more)


def table_of(comparison):
    return pd.DataFrame(comparison.rows).set_index("variant")


def test_means_differences_intervals_and_p_values_match_scipy(tmp_path):
    comparison = by_seed(tmp_path, ACCURACY)
    table = table_of(comparison)
    assert table["metric"].tolist() == ["test_accuracy"] * 4
    p_values = {}
    for name in ("up", "same", "down"):
        differences = np.subtract(ACCURACY[name], ACCURACY["base"])
        test, row = stats.ttest_1samp(differences, 0), table.loc[name]
        assert [row["mean"], row["std"], row["difference"]] == pytest.approx(
            [np.mean(ACCURACY[name]), stats.tstd(ACCURACY[name]), differences.mean()]
        )
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(test.confidence_interval())
        p_values[name] = test.pvalue
    assert table.loc[["down", "up", "same"], "p_value"].tolist() == pytest.approx(
        [3 * p_values["down"], 2 * p_values["up"], p_values["same"]]
    )
    assert table.loc["base", ["difference", "p_value"]].isna().all()
    assert conclusions.answer(comparison) == (
        "Compared with base on test accuracy, up (+0.028) is better; "
        "same (+0.003) is not clearly different; down (-0.100) is worse."
    )


def test_the_interval_over_seeds_matches_scipy():
    values = [0.91, 0.95, 0.94]
    row = spread({Repeat(seed): value for seed, value in enumerate(values)})
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected)
    assert spread({Repeat(1): 0.5}) == {"n": 1, "mean": 0.5}


def test_holm_keeps_the_order_stays_below_one_and_counts_what_is_untested():
    assert holm([0.01, 0.04, 0.03, 0.005], 4) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.01], 3) == pytest.approx([1, 0.03])


def test_runs_are_paired_by_seed_and_not_by_position(tmp_path):
    comparison = by_seed(
        tmp_path, {"a": [None, 0.2, 0.5, 0.3, 0.9], "b": [0, 0.3, 0.7, 0.35, None]}
    )
    row = table_of(comparison).loc["b"]
    assert (row["n"], row["pairs"]) == (4, 3)
    assert row["p_value"] == pytest.approx(
        stats.ttest_rel([0.3, 0.7, 0.35], [0.2, 0.5, 0.3]).pvalue
    )
    assert "2 of 10 runs have no result" in PaperTable([comparison]).latex()


@pytest.mark.parametrize(
    ("a", "b", "note"),
    [
        ([0.1], [0.2], "too few seeds to test: 1 of the 3"),
        ([0.1, 0.5], [0.2, 0.9], "too few seeds to test: 2 of the 3"),
        ([0.1, 0.2, 0.3], [0.1, 0.2, 0.3], "no spread"),
        ([0.1, 0.2, 0.7], [0.2, 0.3, 0.8], "no spread"),
        ([0.1, 0.2, 0.3], [0.1, math.nan, 0.5], "not finite"),
        ([0.1, 0.2, 0.3], [math.inf, -math.inf, 0.5], "not finite"),
        ([0.1, None], [None, 0.2], "no finished seed in common"),
        ([0.1, 0.2], [None, None], "no run has finished"),
    ],
)
def test_where_no_test_can_be_made_words_stand_in_place_of_numbers(tmp_path, a, b, note):
    comparison = by_seed(tmp_path, {"a": a, "b": b})
    assert not {"ci_low", "ci_high", "p_value"} & comparison.rows[1].keys()
    assert note in comparison.rows[1]["note"]
    assert note in conclusions.differences(comparison)[0]["finding"]
    assert conclusions.answer(comparison).endswith("is untested.")
    assert len(PaperTable([comparison]).markdown().split("\n\n")[0].splitlines()) == 4


SWEEP = {"seed": [1, 2], "optimizer.lr": [1, 2, 3]}


def test_settings_are_chosen_by_the_mean_on_validation_and_reported_on_test(tmp_path):
    # One seed alone would choose 1, and the test split 3.
    validation = {1: [0.0, 9.0], 2: [2.0, 2.0], 3: [math.nan, 1.0]}

    def scores(run):
        lr = run.settings.optimizer.lr
        return {"validation_loss": validation[lr][run.settings.seed - 1], "test_loss": 10 - lr}

    comparison = compare(tmp_path, "ab", SWEEP, scores)
    for row in comparison.rows_of("test_loss"):
        assert (row["selected"], row["selected_on"]) == ("optimizer.lr=2", "validation_loss")
        assert (row["n"], row["mean"]) == (2, 8)
    assert comparison.caveats == []


def test_a_setting_with_missing_seeds_cannot_win(tmp_path):
    def scores(run):
        lr = run.settings.optimizer.lr
        return None if (lr, run.settings.seed) == (3, 2) else {"validation_accuracy": lr / 10}

    assert compare(tmp_path, "a", SWEEP, scores).rows[0]["selected"] == "optimizer.lr=2"


def test_test_scores_choose_nothing(tmp_path):
    comparison = compare(tmp_path, "ab", SWEEP, lambda r: {"test_r2": r.settings.optimizer.lr})
    assert (comparison.rows[0]["mean"], comparison.rows[0]["selected_on"]) == (1, None)


FAILED = {"check": "parity", "passed": False, "detail": ""}


@pytest.mark.parametrize(
    ("fault", "brief"),
    [
        ({"checks": [FAILED]}, "A check failed."),
        ({"data_fingerprint": "other"}, "The runs differ in their data."),
        ({"settings": {"max_test_samples": 5}}, "The runs differ in their data."),
    ],
)
def test_what_spoils_a_comparison_is_named(tmp_path, fault, brief):
    def change(run, result):
        return result | fault if run.variant == "up" else result

    assert [c.brief for c in by_seed(tmp_path, ACCURACY, change=change).caveats] == [brief]


@pytest.mark.parametrize(
    ("metric", "best"),
    [("f1_macro", ["up"]), ("neg_log_loss", ["up"]), ("loss", ["down"]), ("odd", [])],
)
def test_the_best_is_marked_only_where_the_direction_is_known(tmp_path, metric, best):
    values = {name: ACCURACY[name] for name in ("base", "up", "down")}
    lines = PaperTable([by_seed(tmp_path, values, f"test_{metric}")]).markdown().splitlines()
    assert [line.split()[1] for line in lines[2:]] == list(values)
    assert [line.split()[1] for line in lines if "**" in line] == best


def test_a_best_value_that_is_not_significantly_better_is_not_bold(tmp_path):
    assert stats.ttest_rel(ACCURACY["up"], ACCURACY["same"]).pvalue > 0.05
    table = PaperTable([by_seed(tmp_path, ACCURACY)])
    assert "**" not in table.markdown() and "mathbf" not in table.latex()
    assert "better than all others in test accuracy" in table.markdown()


def test_the_table_can_show_intervals_and_p_values(tmp_path):
    values = {name: ACCURACY[name] for name in ("base", "up")}
    low, high = stats.ttest_1samp(values["up"], 0).confidence_interval()
    p_value = stats.ttest_rel(*values.values()).pvalue
    lines = PaperTable([by_seed(tmp_path, values)], with_intervals=True).markdown().splitlines()
    assert lines[3] == f"| up | 4 | **0.770 [{low:.3f}, {high:.3f}]** | {p_value:.3f} |"
    alone = {"test_r2": 0.5, "test_r2_ci_low": 0.25, "test_r2_ci_high": 0.75}
    table = PaperTable([compare(tmp_path, "ab", {}, lambda _: alone)], with_intervals=True)
    assert "$0.5000 [0.2500, 0.7500]$ & n/a" in table.latex()


FOLDS = {"a": [0.83, 0.70, 0.66, 0.71, 0.70], "b": [0.86, 0.71, 0.70, 0.71, 0.73]}


@pytest.mark.parametrize("unit", ["fold", "dataset"])
def test_folds_and_datasets_are_averaged_and_tested_with_nadeau_and_bengios_correction(
    tmp_path, unit
):
    def scores(run):
        fold = run.settings.fold or int(run.settings.dataset)
        noise = run.settings.seed * 0.01 * (run.variant == "b")
        value = FOLDS[run.variant][fold - 1] + noise - 0.005 * (run.variant == "b")
        return {"test_accuracy": value, "validation_accuracy": value}

    def change(run, result):
        return result | {"data_fingerprint": f"{run.settings.dataset} {run.settings.fold}"}

    table, sweep = {"kind": "table", "source": "demo-table"}, {"seed": [0, 1]}
    datasets = {"d": table | {"split": {"folds": 5}}}
    if unit == "dataset":
        datasets, sweep = dict.fromkeys("12345", table), sweep | {"dataset": list("12345")}
    comparison = compare(tmp_path, "ab", sweep, scores, change, datasets)
    base, other = comparison.rows_of("test_accuracy")
    assert (base["n"], base["mean"], base["selected"]) == (10, pytest.approx(0.72), None)
    # With 1 test sample to 4 others, the variance is 1/5 + 1/4 of the differences', and not 1/5.
    plain = stats.ttest_rel(FOLDS["b"], FOLDS["a"])
    corrected = 2 * stats.t.sf(plain.statistic / 1.5, 4)
    assert plain.pvalue < 0.05 < corrected == pytest.approx(other["p_value"])
    assert other["ci_high"] - other["ci_low"] == pytest.approx(
        1.5 * np.ptp(plain.confidence_interval())
    )
    assert (other["pairs"], other["paired_by"], comparison.caveats) == (5, unit, [])


def test_the_summary_has_each_swept_dataset_and_their_mean(tmp_path):
    datasets = {name: {"kind": "table", "source": "demo-table"} for name in "ab"}
    experiment = {"task": "mlp", "dataset": "a", "sweep": {"dataset": ["a", "b"], "seed": [1, 3]}}
    study = load_study(write_study(tmp_path, datasets, {"e": experiment}))
    results = {
        run.label: {"metrics": {"test_loss": run.settings.seed + 4 * (run.settings.dataset == "b")}}
        for run in study.runs
    }
    rows = summary_rows(StudyResults(study, {}, {}, results, ""))
    found = [(row.get("dataset"), row["n"], row["mean"]) for row in rows]
    assert found == [("a", 2, 2), ("b", 2, 6), (None, 4, 4)]


def test_the_latex_has_a_row_for_each_variant_with_its_name_as_text(tmp_path):
    table = PaperTable([by_seed(tmp_path, {"a_1 & λ": [0.5, 0.7, 0.6], "[50%]": [0.8, 0.9, 0.85]})])
    assert table.latex().splitlines()[2:6] == [
        r"variant & seeds & test accuracy $\uparrow$ \\",
        r"\midrule",
        r"a\_1 \& $\lambda$ & 3 & $0.600 \pm 0.100$ \\",
        r"{[}50\%] & 3 & $\mathbf{0.850 \pm 0.050}$ \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_the_latex_compiles(tmp_path):
    values = {"\\end{x} #~^$ Ω é": [1.0, None], "[b]": [-2.0, 3.0], "*c": [math.nan, 1.0]}
    both = [by_seed(tmp_path, values, "test_r2"), by_seed(tmp_path, ACCURACY)]
    (tmp_path / "paper.tex").write_text(
        "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n"
        f"{PaperTable(both).latex()}\n{PaperTable(both, True).latex()}\\end{{document}}"
    )
    assert "Output written" in run("pdflatex", "-halt-on-error", "paper.tex", cwd=tmp_path).stdout


@pytest.mark.parametrize("name", ["auroc", "f1_score", "psnr", "sharpness"])
def test_a_sweep_has_a_winner_or_says_why_not(tmp_path, name):
    def scores(run):
        return {f"validation_{name}": run.settings.optimizer.lr}

    comparison = compare(tmp_path, ["base"], {"optimizer.lr": [0.1, 0.2]}, scores)
    if name == "sharpness":
        assert "best_by and best_is" in comparison.caveats[0].in_full
    else:
        assert (comparison.choices[0].group.swept, comparison.caveats) == (
            {"optimizer.lr": 0.2},
            [],
        )
