"""What a custom task can declare: its buffers' reductions, weighted metrics, a whole-step loss."""

import pytest
import torch
from helpers import ROOT, result_of, sharded_study, steps_of, train_here, write_idx
from safetensors.torch import load_file
from training_lab import task_of

from everyrank.train.batches import BatchSampler, prepare, to_device
from everyrank.utils.errors import TrainingError

TASKS = """
import torch
from everyrank import FineTuningTask, Loss, Mean, PackedTask, RolloutTask, Task
from everyrank.core.rows import WholeSamples

class Plain(Task):
    def build_model(self):
        model = torch.nn.Linear(16, 1)
        model.register_buffer("seen", torch.tensor(0))
        return model

    def loss(self, model, batch):
        return model(batch["features"]).square().sum()

class Counts(Plain):
    def loss(self, model, batch):
        model.seen += len(batch["features"]) * model.training
        return super().loss(model, batch)

class Declares(Counts):
    buffer_reductions = {"seen": "sum"}

class CountsInEvaluationToo(Declares):
    def loss(self, model, batch):
        model.seen += len(batch["features"])
        return Plain.loss(self, model, batch)

class Weighted(Plain):
    def loss(self, model, batch):
        weights = torch.full((len(batch["label"]),), 0.3, dtype=torch.float64)
        metrics = {"half": Mean(weights.sum() / 2, weights.sum()), "lr": 7 * len(weights)}
        return Loss(super().loss(model, batch), metrics)

class EvaluatesAMean(Plain):
    def evaluate(self, model, batch):
        return {"error": model(batch["features"]).abs().mean()}

class HasRows(Plain):
    rows, unit = 7, "kg"

class Specialized(Plain, PackedTask, RolloutTask, FineTuningTask):
    unit, headline, evaluates_at_start = "tokens", "grad_norm", True

    def prepare(self, rows, training):
        return super().prepare(rows, training) | {"prepared": True}

    def rows(self, order, lengths, training):
        return WholeSamples(order, lengths)

    def loss(self, model, batch):
        assert batch["prepared"]
        return super().loss(model, batch)

    def advise(self, steps):
        return f"advice {len(steps)}"
"""


@pytest.fixture
def train(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)

    def run(name):
        experiment = {"task": f"{tmp_path}/tasks.py:{name}", "dataset": "rows", "epochs": 1}
        experiments = {"e": experiment | {"global_batch": 13, "micro_batch": 4}}
        study = sharded_study(
            tmp_path, {"rows": {"kind": "table", "source": "demo-table"}}, experiments
        )
        train_here(study)
        return study

    return run


def test_a_counter_is_summed_if_declared_and_else_stops_the_run(train):
    assert load_file(train("Declares").run("e").folder / "model.safetensors")["seen"] == 13
    with pytest.raises(TrainingError, match="the buffers seen change in the forward pass"):
        train("Counts")


def test_evaluation_leaves_no_trace_in_the_buffers(train):
    folder = train("CountsInEvaluationToo").run("e").folder
    assert load_file(folder / "model.safetensors")["seen"] == 13


def test_fractional_counts_stay_and_our_columns_are_not_overwritten(train):
    study = train("Weighted")
    (step,) = steps_of(study, "e")
    assert (step["half"], step["lr"], step["task_lr"]) == (0.5, 0.001, 7)
    assert result_of(study, "e")["metrics"]["test_half"] == 0.5


def test_a_mean_from_evaluate_stops_the_run(train):
    with pytest.raises(TrainingError, match=r"(?s)evaluate's error stays the same.*mean_metric"):
        train("EvaluatesAMean")


def test_a_plain_task_may_use_the_names_of_other_classes_hooks(train):
    assert "samples_per_s" in result_of(train("HasRows"), "e")["metrics"]


def test_a_task_may_derive_from_all_specialized_classes(train, capsys):
    metrics = result_of(train("Specialized"), "e")["metrics"]
    assert {"tokens_per_s", "initial_test_loss"} <= metrics.keys()
    output = capsys.readouterr().out
    assert "advice 1" in output
    assert "grad_norm" in output


def test_a_whole_step_loss_has_the_gradient_of_one_large_batch(tmp_path):
    write_idx(tmp_path / "images")
    source = (ROOT / "examples/contrastive.py").read_text().replace("Dropout(0.3)", "Identity()")
    (tmp_path / "task.py").write_text(source)
    experiment = {"task": f"{tmp_path}/task.py:Contrastive", "dataset": "images", "steps": 1}
    experiment |= {"global_batch": 30, "optimizer": {"name": "sgd", "lr": 1}}
    experiments = {"e": experiment | {"micro_batch": 7}, "one": experiment | {"micro_batch": 30}}
    datasets = {"images": {"kind": "images", "source": tmp_path / "images"}}
    study = sharded_study(tmp_path, datasets, experiments)
    assert all(check["passed"] for check in train_here(study)["checks"])

    task, model, split = task_of(study, "one")
    batch = prepare(task, split, BatchSampler(task, split).step(1), 0)[1]
    loss = task.step_loss(model, task.embed(model, batch))
    (loss.total / 30).backward()
    expected = {name: weight.detach() - weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(load_file(study.run("e").folder / "model.safetensors"), expected)
    (step,) = steps_of(study, "e")
    assert step["loss"] == pytest.approx(loss.total.item() / 30)
    assert step["accuracy"] == loss.metrics["accuracy"].item() / 30


def test_a_random_step_loss_makes_the_same_draw_for_all_its_gradients(tmp_path):
    """Scaled by one draw, the loss is linear in the weight, so it equals weight times gradient."""
    (tmp_path / "task.py").write_text(
        "import torch, everyrank\n"
        "class Drawn(everyrank.EmbeddingTask):\n"
        "    def build_model(self): return torch.nn.Linear(16, 1, bias=False)\n"
        "    def embed(self, model, batch): return model(batch['features'])\n"
        "    def step_loss(self, model, rows): return rows.sum() * torch.rand(())\n"
    )
    experiment = {"task": f"{tmp_path}/task.py:Drawn", "dataset": "rows", "steps": 1}
    experiment |= {"micro_batch": 4, "optimizer": {"name": "sgd", "lr": 1}}
    rows = {"kind": "table", "source": "demo-table"}
    study = sharded_study(tmp_path, {"rows": rows}, {"e": experiment})
    train_here(study)
    before = task_of(study, "e")[1].weight.detach()
    gradient = before - load_file(study.run("e").folder / "model.safetensors")["weight"]
    assert steps_of(study, "e")[0]["loss"] == pytest.approx((before * gradient).sum().item(), 1e-4)


def test_an_expanded_tensor_is_made_contiguous_before_it_is_pinned(monkeypatch):
    """As `pin_memory` does, the stand-in copies into a tensor of the same strides."""

    def pinned(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    expanded = torch.arange(3.0).expand(2, 3)
    assert to_device(expanded, torch.device("cuda")).equal(expanded)
