"""`step`, `phases`, `uses`, Muon and `plateau`, each against a plain PyTorch loop."""

import json

import pytest
import torch
from helpers import (
    ROOT,
    killed_after,
    on_ranks,
    result_of,
    sharded_study,
    snakemake,
    steps_of,
    train_here,
    write_study,
)
from research_tasks import layers, summed, with_penalty
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForSeq2SeqLM

from everyrank import ShardDataset, collate, load_model, load_study
from everyrank.study.state import StudyState
from everyrank.utils.errors import DataError, StudyError

ROWS = {"kind": "table", "source": "demo-table", "audit": {"world_size": 1, "workers": 0}}
ROWS |= {"split": {"train": 0.75, "validation": 0.125, "test": 0.125}}
STEPS, RATE = 8, 0.05


def experiment(task, **changes):
    """Each step has all 12 training rows, so a plain loop needs no order."""
    sizes = {"steps": STEPS, "global_batch": 12, "micro_batch": 3, "checkpoint_every": 5}
    named = {"task": f"{ROOT}/tests/support/research_tasks.py:{task}", "dataset": "rows"}
    return named | sizes | {"optimizer": {"lr": RATE}} | changes


EXPERIMENTS = {
    "annealed": experiment("Annealed"),
    "phases": experiment("InPhases"),
    "student": experiment("Student", uses={"teacher": "annealed"}),
    "head": experiment("NewHead", uses={"teacher": "annealed"}),
    "thaws": experiment("Thaws"),
    "penalised": experiment("Penalised"),
    "muon": experiment("Annealed", optimizer={"name": "muon", "lr": RATE, "weight_decay": 0.1}),
    "plateau": experiment(
        "Annealed", optimizer={"lr": 0.5}, schedule={"name": "plateau", "patience": 0}
    ),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    forms = {"": {}, "_killed": {}, "_ranks": {}, "_sharded": {"shard_weights": True}}
    experiments = {n + end: own | forms[end] for n, own in EXPERIMENTS.items() for end in forms}
    study = sharded_study(tmp_path_factory.mktemp("research"), {"rows": ROWS}, experiments)
    for name in EXPERIMENTS:
        train_here(study, name)
    return study


def rows_of(lab, split="train"):
    return collate(list(ShardDataset(lab.layout.data("rows") / split)))


def update(optimizers, model, loss):
    model.zero_grad()
    (loss / 12).backward()
    for optimizer in optimizers:
        optimizer.step()


def assert_trained(lab, name, model, atol=1e-5):
    found = load_file(lab.run(name).folder / "model.safetensors")
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=atol)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return layers()


def test_the_step_counts_from_one(lab, model):
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for step in range(1, STEPS + 1):
        update([optimizer], model, summed(model, rows_of(lab), step))
    assert_trained(lab, "annealed", model)


def test_a_phase_has_its_own_optimizer_and_sees_the_update_before(lab, model):
    body, head = (torch.optim.Adam(part.parameters(), RATE) for part in (model[:3], model[2:]))
    for step in range(1, STEPS + 1):
        update([body], model, summed(model, rows_of(lab), step))
        update([head], model, loss := summed(model, rows_of(lab), 3 * step))
    assert_trained(lab, "phases", model)
    assert steps_of(lab, "phases")[-1]["head_loss"] == pytest.approx(loss.item() / 12, rel=1e-4)


def test_a_student_learns_from_the_frozen_teacher(lab, model):
    model.load_state_dict(load_file(lab.run("annealed").folder / "model.safetensors"))
    torch.manual_seed(0)
    student, features = nn.Linear(16, 2), rows_of(lab)["features"]
    optimizer = torch.optim.Adam(student.parameters(), RATE)
    for _ in range(STEPS):
        update([optimizer], student, (student(features) - model(features)).square().sum())
    assert_trained(lab, "student", student)


def test_a_used_model_can_get_a_new_head(lab, model):
    model.load_state_dict(load_file(lab.run("annealed").folder / "model.safetensors"))
    torch.manual_seed(1)
    model[4] = nn.Linear(8, 2)
    optimizer = torch.optim.Adam(model[4].parameters(), RATE)
    for step in range(1, STEPS + 1):
        update([optimizer], model, summed(model, rows_of(lab), step))
    assert_trained(lab, "head", model)


def test_a_trainable_weight_may_be_frozen_for_some_steps(lab, model):
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for step in range(1, STEPS + 1):
        model[0].requires_grad_(step > 3)
        update([optimizer], model, summed(model, rows_of(lab), step))
    assert_trained(lab, "thaws", model)


def test_a_loss_with_a_gradient_penalty_is_trained_and_scored(lab, model):
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for _ in range(STEPS):
        update([optimizer], model, with_penalty(model, rows_of(lab)))
    assert_trained(lab, "penalised", model)
    expected = with_penalty(model, rows_of(lab, "test")).item() / 2
    assert result_of(lab, "penalised")["metrics"]["test_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        (experiment("Thaws", freeze=["0.*"]), r"step 4 unfreezes 0\.weight, 0\.bias"),
        (experiment("Skips"), "the loss of step 2 depends on no trainable weight"),
    ],
)
def test_a_step_that_would_not_train_its_weights_is_refused(tmp_path, given, fault):
    with pytest.raises(StudyError, match=fault):
        train_here(sharded_study(tmp_path, {"rows": ROWS}, {"e": given}))


def test_muon_is_torchs_for_hidden_matrices_and_adamw_for_the_rest(lab, model):
    hidden, biases = [model[0].weight, model[2].weight], [model[n].bias for n in (0, 2, 4)]
    muon = torch.optim.Muon(hidden, RATE, 0.1, adjust_lr_fn="match_rms_adamw")
    groups = [{"params": [model[4].weight]}, {"params": biases, "weight_decay": 0}]
    optimizers = [muon, torch.optim.AdamW(groups, RATE, weight_decay=0.1)]
    for step in range(1, STEPS + 1):
        update(optimizers, model, summed(model, rows_of(lab), step))
    assert_trained(lab, "muon", model, atol=2e-3)  # It orthogonalizes in bf16.


def test_plateau_is_torchs_scheduler_on_the_validation_loss(lab):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.5)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0, eps=0
    )
    rates = []
    for evaluation in result_of(lab, "plateau")["evaluations"]:
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(evaluation["validation_loss"])
    assert [step["lr"] for step in steps_of(lab, "plateau")] == pytest.approx(rates)
    assert rates[4] < rates[0]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_kill_changes_no_bit(lab, name):
    with killed_after(5):
        train_here(lab, f"{name}_killed")
    resumed = train_here(lab, f"{name}_killed")
    assert resumed["resumed_from_step"] == 5
    assert resumed["weights_sha256"] == result_of(lab, name)["weights_sha256"]


def test_neither_ranks_nor_shards_change_a_bit(lab):
    names = [name + end for name in EXPERIMENTS for end in ("_ranks", "_sharded")]
    on_ranks(2, lab, *names)
    for name in names:
        two, one = result_of(lab, name), result_of(lab, name.partition("_")[0])
        assert (two["weights_sha256"], two["world_size"]) == (one["weights_sha256"], 2), name


@pytest.mark.parametrize("task", ["WithScheduler", "SetsItsRate"])
def test_a_rate_that_the_task_sets_is_never_overwritten(tmp_path, task):
    study = sharded_study(tmp_path, {"rows": ROWS}, {"e": experiment(task, parity_steps=0)})
    with pytest.raises(StudyError, match="sets the optimizer's learning rate"):
        train_here(study)


def test_a_cycle_of_uses_is_refused(tmp_path):
    pair = {a: experiment("Student", uses={"teacher": b}) for a, b in ("ab", "ba")}
    with pytest.raises(StudyError, match="or use itself"):
        load_study(write_study(tmp_path, {"rows": ROWS}, pair))


def test_used_runs_pair_by_fold(tmp_path):
    pair = {name: EXPERIMENTS[name] for name in ("annealed", "student")}
    study = load_study(write_study(tmp_path, {"rows": ROWS | {"split": {"folds": 3}}}, pair))
    teachers = [study.earlier_runs(run)[0].name for run in study.runs_of("student")]
    assert teachers == ["fold-1", "fold-2", "fold-3"]


def test_what_the_teacher_was_trained_on_is_not_scored(tmp_path):
    other = ROWS | {"split": {"train": 0.75, "test": 0.25, "seed": 1}}
    pair = {"annealed": experiment("Annealed", dataset="other"), "e": EXPERIMENTS["student"]}
    study = sharded_study(tmp_path, {"rows": ROWS, "other": other}, pair)
    train_here(study, "annealed")
    with pytest.raises(DataError, match="annealed/default"):
        train_here(study)


@pytest.mark.slow
def test_a_student_waits_for_its_teacher_and_is_trained_again_with_it(tmp_path):
    pair = {name: EXPERIMENTS[name] for name in ("student", "annealed")}
    snakemake(path := write_study(tmp_path, {"rows": ROWS}, pair))
    before = result_of(load_study(path), "student")["weights_sha256"]
    document = json.loads(path.read_text())
    document["experiments"]["annealed"]["steps"] = 3
    path.write_text(json.dumps(document))
    study = load_study(path)
    assert StudyState(study).result(study.run("student")) is None
    snakemake(path)
    assert result_of(study, "student")["weights_sha256"] != before


def test_a_transformers_model_opens_with_from_pretrained(tmp_path):
    study = sharded_study(tmp_path, {"rows": ROWS}, {"e": experiment("Translates", steps=2)})
    train_here(study)
    folder, tokens = study.run("e").folder, torch.tensor([[1, 5, 3]])
    theirs, found = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    logits = [own(tokens, labels=tokens).logits for own in (theirs, load_model(folder))]
    torch.testing.assert_close(*logits)
    stored = load_file(folder / "model.safetensors")
    assert [name for name in stored if stored[name].shape == (9, 8)] == ["shared.weight"]
