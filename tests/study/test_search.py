"""`search`: its draws, and a study in which some trials diverge."""

import sys

import pytest
import torch
from helpers import ROOT, run, sharded_study, train_here, write_study

from everyrank import load_study, load_tables
from everyrank.report.closing import closing_lines
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.utils.errors import Diverged, StudyError

ROWS = {"rows": {"kind": "table", "source": "demo-table"}}
RANGES = {"optimizer.lr": {"log_uniform": [1e-5, 1e-1]}, "ema": {"uniform": [0.5, 0.9]}}
RANGES |= {"epochs": {"integer": [1, 4]}, "optimizer.name": ["adam", "sgd"]}


def runs_of(folder, search, **more):
    given = {"task": "mlp", "dataset": "rows", "search": search} | more
    return load_study(write_study(folder, ROWS, {"e": given})).runs


@pytest.mark.parametrize("seed", range(3))
def test_trials_cover_their_ranges_evenly_and_more_begin_with_the_same(tmp_path, seed):
    few, many = (runs_of(tmp_path, RANGES | {"trials": n, "seed": seed}) for n in (5, 40))
    assert [(run.name, run.settings) for run in few] == [(r.name, r.settings) for r in many[:5]]
    assert all(run.chooses for run in many)
    rates = [run.settings.optimizer.lr for run in many]
    for power in range(-5, -1):
        assert 8 <= sum(10**power <= rate < 10 ** (power + 1) for rate in rates) <= 12
    assert {run.settings.epochs for run in many} == {1, 2, 3, 4}
    assert all(0.5 <= run.settings.ema <= 0.9 for run in many)
    assert few[0].swept != runs_of(tmp_path, RANGES | {"trials": 1, "seed": 9})[0].swept


def test_lists_give_no_trial_twice_and_each_trial_gets_the_sweep(tmp_path):
    runs = runs_of(tmp_path, {"trials": 9, "epochs": [1, 2]}, sweep={"seed": [1, 2]})
    found = sorted((run.settings.epochs, run.settings.seed) for run in runs)
    assert found == [(1, 1), (1, 2), (2, 1), (2, 2)]


@pytest.mark.parametrize(
    ("search", "fault"),
    [
        ({"trials": 3}, "give trials and ranges"),
        ({"epochs": [1]}, "trials"),
        ({"trials": 3, "ema": {"uniform": [1, 0]}}, "one rising range"),
        ({"trials": 3, "ema": {"log_uniform": [0, 1]}}, "log_uniform"),
        ({"trials": 3, "seed": 1, "optimizer.lr": [1]}, "the sweep or a variant sets this too"),
    ],
)
def test_a_search_that_is_written_wrongly_is_refused(tmp_path, search, fault):
    with pytest.raises(StudyError, match=fault):
        runs_of(tmp_path, search, sweep={"optimizer.lr": [0.1]})


def test_validation_picks_the_winner_and_a_diverged_trial_is_a_result(tmp_path):
    given = {"task": f"{ROOT}/tests/support/research_tasks.py:Annealed", "dataset": "rows"}
    given |= {"steps": 6, "global_batch": 4, "micro_batch": 2, "optimizer": {"name": "sgd"}}
    search = {"trials": 3, "optimizer.lr": [1e-6, 0.1, 1e30]}
    rows = {"rows": ROWS["rows"] | {"split": {"train": 0.5, "validation": 0.25, "test": 0.25}}}
    study = sharded_study(tmp_path, rows, {"e": given | {"search": search}})
    results = [train_here(study, "e", run.name) for run in study.runs]
    assert [train_here(study, "e", run.name) for run in study.runs] == results
    gathered = StudyResults.gather(study)
    write_report(gathered)
    tables = load_tables(study.layout.root)
    runs = tables["runs"].set_index("optimizer.lr")
    assert runs["status"].to_dict() == {1e-6: "finished", 0.1: "finished", 1e30: "diverged"}
    assert not gathered.faults()
    assert f"optimizer.lr={runs['validation_loss'].idxmin()} is best" in closing_lines(gathered)
    assert tables["findings"].set_index("code").loc["diverged", "level"] == "note"
    assert "1 of the 3 runs diverged" in study.layout.report.read_text()
    best = runs.loc[runs["validation_loss"].idxmin(), "run"]
    assert f"this shows e/{best}" in study.layout.report.read_text()
    plot = (study.layout.plots / "experiments/e/search_over_optimizer_lr.svg").read_text()
    assert "1e+" in plot
    assert "mathdefault" not in plot

    given["optimizer"]["lr"] = 1e30
    with pytest.raises(Diverged):
        train_here(sharded_study(tmp_path / "alone", rows, {"e": given}))


def test_a_trial_that_gives_a_distribution_a_nan_has_diverged(tmp_path):
    torch.distributions.Distribution.set_default_validate_args(True)
    given = {"task": f"{ROOT}/tests/support/research_tasks.py:Gaussian", "dataset": "rows"}
    given |= {"steps": 6, "global_batch": 4, "micro_batch": 2, "optimizer": {"name": "sgd"}}
    given["search"] = {"trials": 1, "optimizer.lr": [1e30]}
    assert train_here(sharded_study(tmp_path, ROWS, {"e": given}))["status"] == "diverged"


@pytest.mark.slow
def test_report_works_after_run(tmp_path):
    write_study(tmp_path, ROWS, {"e": {"task": "mlp", "dataset": "rows", "steps": 2}})
    for command in (["run", "study.yaml", "e"], ["report"]):
        run(sys.executable, "-m", "everyrank", *command, cwd=tmp_path)
    assert list(load_tables(tmp_path / "results")["runs"]["status"]) == ["finished"]
