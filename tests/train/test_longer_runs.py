"""A run that is made longer resumes where it can, and ends as one that was always that long."""

import pytest
from helpers import ROOT, own_task_study, sharded_study, train_here

from everyrank import EveryrankError, load_study
from everyrank.tasks.optimization import Schedule

MLP = {"task": "mlp", "dataset": "rows", "global_batch": 5, "checkpoint_every": 2}
MLP |= {"keep_checkpoints": 1, "parity_steps": 0}
PLANTED = {"task": f"{ROOT}/tests/support/ordinary_tasks.py:OwnOptimizer"}


def trained(folder, **settings):
    rows = {"kind": "table", "source": "demo-table"}
    return train_here(sharded_study(folder, {"rows": rows}, {"e": MLP | settings}))


@pytest.mark.parametrize(
    ("settings", "short", "long", "shared"),
    [
        ({}, {"steps": 7}, {"steps": 11}, 7),
        ({}, {"epochs": 2}, {"epochs": 3}, 6),
        ({"schedule": {"name": "wsd", "decay_steps": 5}}, {"steps": 12}, {"steps": 20}, 7),
        ({"keep_best": True, "keep_checkpoints": 2}, {"steps": 7}, {"steps": 11}, 6),
        ({"schedule": {"name": "cosine"}}, {"steps": 7}, {"steps": 11}, 0),
        (PLANTED, {"steps": 7}, {"steps": 11}, 0),
    ],
    ids=["constant", "epochs", "wsd", "best", "cosine", "custom schedule"],
)
def test_it_resumes_from_the_last_shared_checkpoint(tmp_path, settings, short, long, shared):
    trained(tmp_path / "extended", **settings | short)
    extended = trained(tmp_path / "extended", **settings | long)
    assert extended["resumed_from_step"] == shared
    assert extended["files"] == trained(tmp_path / "whole", **settings | long)["files"]
    assert all(check["passed"] for check in extended["checks"])


def test_wsd_warms_up_stays_and_decays():
    schedule = Schedule(name="wsd", warmup_steps=2, decay_steps=4, final_share=0)
    rates = [schedule.rate(8, step, 8) for step in range(1, 9)]
    assert rates == [4, 8, 8, 8, 6, 4, 2, 0]


@pytest.mark.parametrize("key", ["results", "init_from", "resume_from", "inputs"])
def test_an_address_is_refused_where_only_a_path_will_do(tmp_path, key):
    path, address = own_task_study(tmp_path, "WithPlan").files[0], "s3://bucket/key"
    given = {key: [address] if key == "inputs" else address}
    with pytest.raises(EveryrankError, match="takes a path, not the address s3://bucket/key"):
        load_study(path, overrides=given if key == "results" else {"experiments": {"e": given}})
