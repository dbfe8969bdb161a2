"""Groups, frozen weights, the moving average, schedules and early stopping, beside torch's own."""

import pytest
import torch
from helpers import ROOT, killed_after, messages_of, sharded_study, steps_of, train_here
from safetensors.torch import load_file
from torch.optim import lr_scheduler, swa_utils
from training_lab import THREE_SPLITS, task_of, weights_of

from everyrank import EveryrankError, collate
from everyrank.tasks.optimization import Schedule


def study_of(folder, task="WithPlan", split=THREE_SPLITS, **settings):
    """Each step has the whole training split, so that a plain loop needs no order."""
    experiment = {
        "task": f"{ROOT}/tests/support/ordinary_tasks.py:{task}",
        "dataset": "rows",
        "steps": 6,
    }
    rows = {"kind": "table", "source": "demo-table", "split": split}
    return sharded_study(folder, {"rows": rows}, {"e": experiment | settings})


def plain_steps(study, make_optimizer):
    task, model, samples = task_of(study, "e")
    optimizer, batch = make_optimizer(model), collate(list(samples))
    for _ in range(6):
        yield model, optimizer
        optimizer.zero_grad()
        (task.loss(model, batch) / len(samples)).backward()
        optimizer.step()
    yield model, optimizer


def test_groups_frozen_weights_and_the_average_follow_a_plain_loop(tmp_path):
    groups = [{"match": "2.weight", "lr": 0.1, "weight_decay": 0.5}, {"match": "2.*", "lr": 0.02}]
    optimizer = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "groups": groups}
    study = study_of(tmp_path, optimizer=optimizer, freeze="0.bias", ema=0.6)
    metrics = train_here(study)["metrics"]

    def adamw(model):
        own = [(model[0].weight, 0.01, 0.1), (model[2].weight, 0.1, 0.5), (model[2].bias, 0.02, 0)]
        return torch.optim.AdamW([{"params": p, "lr": r, "weight_decay": d} for p, r, d in own])

    steps = plain_steps(study, adamw)
    average = swa_utils.AveragedModel(next(steps)[0], avg_fn=swa_utils.get_ema_avg_fn(0.6))
    for model, _ in steps:
        average.update_parameters(model)
    torch.testing.assert_close(weights_of(study, "e"), dict(model.state_dict()))
    exported = load_file(study.run("e").folder / "ema/model.safetensors")
    torch.testing.assert_close(exported, dict(average.module.state_dict()))
    assert metrics["trainable_parameters"] == metrics["parameters"] - 8
    assert metrics["ema_test_loss"] != metrics["test_loss"]


def test_a_tasks_own_optimizer_and_schedule_follow_a_plain_loop(tmp_path):
    study = study_of(tmp_path, "OwnOptimizer")
    train_here(study)
    steps = plain_steps(study, lambda model: torch.optim.RMSprop(model.parameters(), momentum=0.5))
    for number, (model, optimizer) in enumerate(steps, start=1):  # noqa: B007
        optimizer.param_groups[0]["lr"] = 1e-3 / number
    torch.testing.assert_close(weights_of(study, "e"), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("given", "reference"),
    [
        ({"name": "step", "every": 3, "factor": 0.5}, lambda o: lr_scheduler.StepLR(o, 3, 0.5)),
        ({"name": "linear", "final_share": 0.2}, lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 10)),
    ],
)
def test_a_schedule_has_the_rates_of_torchs(given, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler, rates = reference(optimizer), [0.3]
    for _ in range(10):
        optimizer.step()
        scheduler.step()
        rates += scheduler.get_last_lr()
    # Like `cosine`, `linear` reaches its final share in the last step, and not after it.
    expected = rates[1:] if given["name"] == "linear" else rates[:-1]
    assert [Schedule(**given).rate(0.3, step, 10) for step in range(1, 11)] == pytest.approx(
        expected
    )


OVERFITS = {"steps": 60, "optimizer": {"lr": 0.05}, "checkpoint_every": 1}
OVERFITS |= {"early_stopping": {"patience": 3}}


def test_early_stopping_keeps_the_best_and_survives_a_kill(tmp_path):
    whole, broken = (study_of(tmp_path / name, **OVERFITS) for name in ("whole", "broken"))
    result = train_here(whole)
    metrics, evaluations = result["metrics"], result["evaluations"]
    best = min(evaluations, key=lambda evaluation: evaluation["validation_loss"])
    assert metrics["steps"] == best["step"] + 3 < 60
    assert (metrics["stopped_early"], metrics["best_step"]) == (1, best["step"])
    assert metrics["best_test_loss"] == best["test_loss"] == metrics["test_loss"]
    assert metrics["test_loss"] != evaluations[-1]["test_loss"]
    assert result["weights_sha256"] == result["files"]["best/model.safetensors"]
    with killed_after(best["step"] + 2):
        train_here(broken)
    assert train_here(broken)["resumed_from_step"] == best["step"] + 2
    assert steps_of(broken, "e") == steps_of(whole, "e")
    kept = [study.run("e").folder / "best/model.safetensors" for study in (whole, broken)]
    assert kept[0].read_bytes() == kept[1].read_bytes()


def test_best_is_turns_the_choice_around(tmp_path):
    result = train_here(study_of(tmp_path, best_by="validation_loss", best_is="highest"))
    losses = [evaluation["validation_loss"] for evaluation in result["evaluations"]]
    assert result["metrics"]["best_validation_loss"] == max(losses) > min(losses)


def test_an_own_optimizers_plain_state_survives_a_kill(tmp_path):
    whole, broken = (
        study_of(tmp_path / name, "PlainOptimizerState", checkpoint_every=3) for name in "ab"
    )
    with killed_after(3):
        train_here(broken)
    assert train_here(broken)["weights_sha256"] == train_here(whole)["weights_sha256"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"freeze": "conv*"}, "freeze: 'conv\\*' matches no weight.*0.weight, 0.bias"),
        ({"freeze": "*"}, "freeze"),
        ({"optimizer": {"groups": [{"match": "1.*"}]}}, "optimizer.groups: '1.*' matches no"),
        ({"optimizer": {"groups": [{"match": "*"}, {"match": "2.*"}]}}, "an earlier group"),
        ({"best_by": "validation_accuracy"}, "this run has no metric validation_accuracy"),
        ({"best_by": "validation_iou2"}, "is a higher validation_iou2 better"),
        ({"early_stopping": {}, "split": {"train": 0.5}}, "validation split"),
        ({"best_by": "ema_test_loss"}, "Choose by ema_validation_loss"),
        ({"early_stopping": {}, "evaluate_every": 0}, "counts evaluations"),
        ({"schedule": {"every": 3}}, "add name: step"),
    ],
)
def test_a_control_that_cannot_work_is_refused_before_training(tmp_path, settings, cause):
    with pytest.raises(EveryrankError, match=cause):
        train_here(study_of(tmp_path, **settings))
    assert not list(tmp_path.glob("**/step-*"))


def test_a_run_without_any_gradient_gets_a_warning(tmp_path):
    (warning,) = messages_of(
        train_here(study_of(tmp_path, "Scaled", model={"scale": 0})), "no_gradient"
    )
    assert "nothing was learnt" in warning


def test_a_later_stage_starts_from_the_best_weights_and_scales_its_own_label(tmp_path):
    datasets = {}
    for name, scale in (("small", 1), ("large", 1000)):
        (tmp_path / f"{name}.csv").write_text(
            "x,y\n" + "".join(f"{n},{scale * (n + n % 3)}\n" for n in range(40))
        )
        table = {"kind": "table", "label": "y", "label_type": "number", "split": THREE_SPLITS}
        datasets[name] = table | {"source": tmp_path / f"{name}.csv"}
    first = {"task": "mlp", "dataset": "small", "steps": 9, "early_stopping": 9}
    first |= {"best_by": "validation_loss", "best_is": "highest"}
    second = {"task": "mlp", "dataset": "large", "steps": 1, "optimizer": {"lr": 1e-12}}
    study = sharded_study(tmp_path, datasets, {"a": first, "b": second | {"init_from": "a/best"}})
    earlier, later = (train_here(study, name)["metrics"] for name in "ab")
    best, started = (
        load_file(study.run("a").folder / "best/model.safetensors"),
        weights_of(study, "b"),
    )
    assert earlier["best_step"] < 9
    torch.testing.assert_close(started["widen.weight"], best["widen.weight"])
    assert 500 < started["label_std"] / best["label_std"] < 2000
    assert later["test_loss"] < 5
    with pytest.raises(EveryrankError, match="a/default writes no ema/"):
        sharded_study(tmp_path, datasets, {"a": first, "b": second | {"init_from": "a/ema"}})
