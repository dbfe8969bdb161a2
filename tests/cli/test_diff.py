"""`everyrank diff`, `trace` and `try` name each planted cause."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, killed_after, replay_here, run, sharded_study, train_here
from own_loops import SIZES, Noisy, new_model

from everyrank import Steps
from everyrank.cli import main
from everyrank.core.fingerprints import as_integers, bit_sum

BASE = {"task": f"{ROOT}/tests/support/planted_task.py:Planted", "dataset": "rows", "steps": 44}
BASE |= {"global_batch": 8, "micro_batch": 4, "checkpoint_every": 10, "parity_steps": 0}
CAUSES = {
    "mirror": (
        {"mirror": True},
        "step 1, in the batches",
        "same samples, in micro-batch 1: batch[",
    ),
    "epsilon": (
        {"eps": 1e-2},
        "step 1, in the gradient",
        "output, in micro-batch 1: 1 (LayerNorm)",
    ),
    "lr": (
        {"doubled_from": 40},
        "step 40, in the updated weights",
        "the learning rate.\nIt is 0.001",
    ),
    "bit": ({"flip": 33}, "step 33, in the gradient", "same forward pass: 0.weight"),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diff")
    rows = np.random.RandomState(0).randn(40, 4).round(3)
    for name in ("rows", "edited"):
        lines = [",".join(map(str, [*row, n % 2])) for n, row in enumerate(rows)]
        (folder / f"{name}.csv").write_text("\n".join(["a,b,c,d,label", *lines]))
        rows[17, 2] += 1
    table = {"kind": "table", "split": {"train": 1}}
    datasets = {name: table | {"source": folder / f"{name}.csv"} for name in ("rows", "edited")}
    experiments = {name: BASE | {"model": model} for name, (model, *_) in CAUSES.items()}
    experiments |= dict.fromkeys(("base", "twin", "killed", "kernels"), BASE)
    experiments |= {"sample": BASE | {"dataset": "edited"}, "short": BASE | {"steps": 5}}
    study = sharded_study(folder, datasets, experiments)
    for name in experiments.keys() - {"killed", "kernels"}:
        train_here(study, name)
    with killed_after(40):
        train_here(study, "killed")
    return study


@pytest.fixture
def diff(study, monkeypatch, capfd):
    replay_here(monkeypatch)

    def compare(first, second, status=1):
        sides = [
            study.run(side).folder if isinstance(side, str) else side for side in (first, second)
        ]
        capfd.readouterr()
        assert main(["diff", *map(str, sides)]) == status
        return capfd.readouterr().out

    return compare


@pytest.mark.parametrize("cause", CAUSES)
def test_a_planted_cause_is_named(diff, cause):
    model, where, what = CAUSES[cause]
    output = diff("base", cause)
    assert f"model.{next(iter(model))}: None in A" in output
    assert f"The runs part at {where}." in output
    assert what in output
    assert ("too large for rounding" in output) == (cause != "lr")
    assert ("from step 30 to" in output) == (cause in ("lr", "bit")), "the nearest checkpoint"


def test_a_changed_sample_is_named(diff):
    assert "1 only in B: sample 18" in diff("base", "sample")


def test_the_same_weights_with_other_scores_are_pointed_out(study, diff, tmp_path):
    twin = shutil.copytree(study.run("twin").folder, tmp_path / "twin")
    result = json.loads((twin / "result.json").read_text())
    result["metrics"]["train_loss"] += 1
    (twin / "result.json").write_text(json.dumps(result))
    assert "Their train_loss differs all the same" in diff("base", twin, status=0)
    assert "all the same" not in diff("base", "twin", status=0)


def test_equal_unfinished_and_shorter_runs(diff, tmp_path):
    assert "the same, bit for bit, in all 44 steps" in diff("base", "twin", status=0)
    assert "agree in the 40 steps" in diff("base", "killed", status=0)
    assert "0.weight" in diff("killed", "bit")
    assert "part at step 6, which only the longer one has" in diff("base", "short")
    with pytest.raises(SystemExit) as stopped:
        diff("base", tmp_path)
    assert stopped.value.code == 2


def test_a_trace_stands_in_for_a_run(diff, study, tmp_path):
    out = tmp_path / "trace.json"
    main(["trace", str(study.run("bit").folder), "--step", "33", "--out", str(out)])
    assert "same forward pass: 0.weight" in diff("base", out)
    assert out.stat().st_size < 50_000


def test_a_run_that_does_not_repeat_here_is_not_traced(diff, study, tmp_path):
    folder = shutil.copytree(study.run("bit").folder, tmp_path / "run")
    result = json.loads((folder / "result.json").read_text())
    result["settings"]["model"] = {}
    (folder / "result.json").write_text(json.dumps(result))
    output = diff("base", folder)
    assert "B cannot be replayed here" in output
    assert "everyrank trace RUN_DIR --step 33" in output


def test_a_released_run_is_compared_by_its_losses(diff, tmp_path):
    runs = shutil.copytree(ROOT / "tests/released/68737ac", tmp_path / "then") / "results/runs"
    assert "agree in the 8 steps" in diff(runs / "finished/default", runs / "unfinished/default", 0)
    assert "The runs part at step 1." in diff("base", runs / "finished/default")


@pytest.mark.slow
def test_other_kernels_look_like_rounding(study):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("torch has only one set of kernels for this processor")
    command = [sys.executable, "-m", "everyrank"]
    run(*command, "train", study.files[0], "kernels", env={"ATEN_CPU_CAPABILITY": "default"})
    done = run(*command, "diff", *(study.run(n).folder for n in ("base", "kernels")), check=False)
    assert done.returncode == 1
    assert "DEFAULT in B" in done.stdout
    assert "That looks like rounding." in done.stdout


def test_a_bit_sum_follows_every_bit_and_no_cut():
    torch.manual_seed(0)
    for values in (torch.randn(99), torch.randn(99).bfloat16(), torch.randn(99).double()):
        (whole, cut) = as_integers([bit_sum([values]), bit_sum(values.split(7))])
        assert whole == cut
        for bit in range(8 * values.element_size()):
            flipped = values.clone()
            flipped.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
            assert as_integers([bit_sum([flipped])]) != [whole]


def test_two_runs_of_an_own_loop_are_compared(diff, tmp_path):
    def train(name, **options):
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in Steps(model, Noisy(), record=tmp_path / name, **SIZES, **options):
            model[1].eps = 0.1 if name == "b" and step.number >= 4 else 1e-5
            for features, _ in step:
                model(features).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return tmp_path / name

    assert "in all 6 steps" in diff(train("a"), train("twin"), status=0)
    assert "run B again with trace_step=4" in diff(train("a"), train("b"))
    assert "1 (BatchNorm1d)" in diff(train("a", trace_step=4), train("b", trace_step=4))


SCRIPT = """
import sys, torch
from everyrank import Steps
torch.manual_seed(0)
model, calls = torch.nn.Sequential(torch.nn.Linear(2, 1)), 0
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in Steps(model, torch.randn(80, 2), global_batch=8, micro_batch=2, epochs=1):
    for rows in step:
        calls += int(sys.argv[1])
        model(rows + calls).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
raise RuntimeError("try has to end the script before this")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "verdict"), [(0, "They agree"), (1, "micro-batch 2: 0 (Linear)")]
)
def test_try_finds_state_that_no_check_can_see(tmp_path, state, verdict):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run(sys.executable, "-m", "everyrank", "try", tmp_path / "script.py", state, check=False)
    assert (done.returncode, verdict in done.stdout) == (state, True), done.stdout
