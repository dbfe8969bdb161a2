"""The tables of a trained study, and their files."""

import os
import shutil
import statistics

import pandas as pd
import pytest
from helpers import ROOT
from reported import HOSTILE, trained
from scipy import stats

from everyrank import load_tables
from everyrank.report.table_files import as_latex, as_markdown, write_tables
from everyrank.report.table_names import TABLES

NAMES = pd.DataFrame({"name": ["50%_of $x$ & {y}", "a|<b>\n*c*", "=1+1", "'007", "NA"], "n": 1})
RELEASED = ROOT / "tests/released/7ebf85f"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return load_tables(trained(tmp_path_factory) / "results")


def test_the_summary_is_over_seeds_for_each_other_value(tables):
    summary = tables["summary"].query("metric == 'test_loss' and experiment == 'ranks'")
    losses = tables["runs"].query("world_size == 1 and experiment == 'ranks'")["test_loss"].tolist()
    assert summary[["world_size", "n"]].to_numpy().tolist() == [[1, 2], [2, 2]]
    assert summary["mean"].tolist() == pytest.approx([statistics.mean(losses)] * 2)
    assert summary["std"].tolist() == pytest.approx([statistics.stdev(losses)] * 2)


def test_the_summary_never_pools_variants(tables):
    summary = tables["summary"].query("metric == 'test_loss' and experiment == 'wide'")
    assert summary[["variant", "n"]].to_numpy().tolist() == [["base", 3]] * 2 + [[HOSTILE, 3]] * 2


def test_a_sweep_over_world_size_gets_speed_ups(tables):
    one, two = tables["runs"].query("seed == 2 and experiment == 'ranks'").itertuples()
    assert (one.speedup, one.efficiency) == (1, 1)
    assert two.speedup == pytest.approx(two.samples_per_s / one.samples_per_s)
    assert two.efficiency == pytest.approx(two.speedup / 2)
    assert {"speedup", "efficiency"} <= set(tables["summary"]["metric"])


def test_the_comparison_follows_from_the_runs_table(tables):
    base, wide = tables["comparison"].query("metric == 'test_loss'").itertuples()
    assert (base.selected, wide.selected, wide.variant) == (*["optimizer.lr=0.01"] * 2, HOSTILE)
    chosen = tables["runs"].query("`optimizer.lr` == 0.01")
    losses = chosen.pivot(index="seed", columns="variant", values="test_loss")
    test = stats.ttest_rel(losses[HOSTILE], losses["base"])
    assert (wide.p_value, wide.ci_low, wide.ci_high) == pytest.approx(
        (test.pvalue, *test.confidence_interval())
    )


def test_with_variants_the_summary_files_begin_with_the_table_for_a_paper(tmp_path_factory):
    folder = trained(tmp_path_factory) / "results/tables"
    assert (folder / "summary.md").read_text().count("±") == 4
    for suffix in ("md", "tex"):
        paper = (folder / f"comparison-wide.{suffix}").read_text()
        first, found, others = (folder / f"summary.{suffix}").read_text().partition(paper)
        assert (first, found) == ("", paper)
        assert "ranks" in others
        assert "wide" not in others


def test_the_released_tables_keep_their_columns(tables):
    assert set(tables) == set(TABLES)
    for name, frame in load_tables(RELEASED / "results").items():
        assert set(frame) <= set(tables[name]), name


def test_a_copy_of_released_results_is_read_as_it_stands(tmp_path):
    results = shutil.copytree(RELEASED, tmp_path / "copy") / "results"
    os.utime(results / "tables/runs.csv", (0, 0))
    assert load_tables(results)["runs"]["test_loss"].notna().tolist() == [True, False]


def test_names_stay_text_in_csv_markdown_and_latex(tmp_path):
    write_tables({"summary": NAMES}, tmp_path / "tables")
    pd.testing.assert_frame_equal(load_tables(tmp_path)["summary"], NAMES)
    assert "\n'=1+1," in (tmp_path / "tables/summary.csv").read_text()
    assert r"| a\|\<b\> \*c\* | 1 |" in as_markdown(NAMES)
    assert r"50\%\_of \$x\$ \& \{y\} & 1 \\" in as_latex(NAMES)


def test_a_swept_switch_is_not_worded_as_a_verdict():
    assert as_markdown(pd.DataFrame({"lora": [True, False]})).endswith("| true |\n| false |\n")
