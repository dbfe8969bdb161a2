"""LightningModules as tasks, against Lightning's own Trainer."""

import pytest
import torch
from helpers import ROOT, killed_after, on_ranks, result_of, sharded_study, train_here
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Subset, default_collate

from everyrank import ShardDataset, load_model
from everyrank.utils.errors import StudyError

pytestmark = pytest.mark.slow
MODULES = ROOT / "tests/support/lightning_modules.py"
POINTS = {"kind": f"{MODULES}:Points", "source": MODULES}
POINTS |= {"split": {"train": 0.6, "validation": 0.15, "test": 0.25}}
DATASETS = {"pairs": POINTS, "dicts": POINTS | {"options": {"as_dict": True}}}


def experiment(module, dataset="pairs", **model):
    """Each step has all training rows, in micro-batches of unequal sizes."""
    sizes = {"epochs": 6, "global_batch": 25, "micro_batch": 5, "test_batch": 3}
    named = {"task": f"{MODULES}:{module}", "dataset": dataset, "model": model}
    return named | sizes | {"checkpoint_every": 3}


EXPERIMENTS = {
    "cycle": experiment("Classifier"),
    "epochs": experiment("Classifier", schedule="epochs", lr=0.1),
    "plateau": experiment("Classifier", schedule="plateau"),
    "encoder": experiment("AutoEncoder", "dicts"),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    pytest.importorskip("lightning")
    forms = {"": {}, "_killed": {}, "_ranks": {}, "_sharded": {"shard_weights": True}}
    experiments = {n + end: own | forms[end] for n, own in EXPERIMENTS.items() for end in forms}
    return sharded_study(tmp_path_factory.mktemp("lightning"), DATASETS, experiments)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_weights_and_scores_are_those_of_lightnings_trainer(lab, name):
    import lightning_modules as user

    metrics, settings = train_here(lab, name)["metrics"], lab.run(name).settings
    points = user.Points(None, as_dict=name == "encoder")

    def loader(split, size):
        stored = ShardDataset(lab.layout.data(settings.dataset) / split)
        firsts = [float(sample.get("x", sample.get("0"))[0]) for sample in stored]
        return DataLoader(
            Subset(points, list(map(points.points[:, 0].tolist().index, firsts))), size
        )

    module = getattr(user, settings.task.rpartition(":")[2])(**settings.model)
    package = user.pytorch_lightning if name == "encoder" else user.lightning
    trainer = package.Trainer(max_epochs=6, logger=False, enable_checkpointing=False)
    trainer.fit(module, loader("train", 25), None if name == "encoder" else loader("validation", 4))
    found = load_file(lab.run(name).folder / "model.safetensors")
    torch.testing.assert_close(found, dict(module.state_dict()), rtol=0, atol=1e-5)
    assert type(load_model(lab.run(name).folder)).__name__ == type(module).__name__
    if name != "encoder":
        assert metrics["validation_loss"] == pytest.approx(trainer.callback_metrics["val_loss"])
        (theirs,) = trainer.test(module, loader("test", 4))
        assert [metrics["test_f1"], metrics["test_accuracy"]] == pytest.approx([*theirs.values()])


def test_neither_ranks_nor_shards_nor_a_kill_change_a_bit(lab):
    on_ranks(2, lab, *(name + end for name in EXPERIMENTS for end in ("_ranks", "_sharded")))
    for name in EXPERIMENTS:
        with killed_after(3):
            train_here(lab, f"{name}_killed")
        one, _ = train_here(lab, name), train_here(lab, f"{name}_killed")
        for other in (result_of(lab, name + end) for end in ("_ranks", "_sharded", "_killed")):
            assert other["weights_sha256"] == one["weights_sha256"], other["experiment"]
            assert other["evaluations"] == one["evaluations"]


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        (experiment("WithHooks"), "would not call on_train_epoch_end, train_dataloader"),
        (experiment("ByHand"), "automatic_optimization"),
        (experiment("TwoOptimizers"), "has to return one optimizer"),
        (experiment("LogsTheLargest"), "Remove reduce_fx"),
        (experiment("AsksTheTrainer"), r"has no trainer\.datamodule"),
        (experiment("Classifier", width=3), "keys under model are its arguments"),
        (experiment("Classifier") | {"optimizer": {"lr": 1}}, "optimizer would have no effect"),
        (experiment("Classifier") | {"metrics": ["f1_macro"]}, "pass a metric of torchmetrics"),
    ],
)
def test_what_would_be_skipped_is_refused_by_name(tmp_path, given, fault):
    pytest.importorskip("lightning")
    with pytest.raises(StudyError, match=fault):
        train_here(sharded_study(tmp_path, {"pairs": POINTS}, {"e": given}))


def test_only_what_is_known_to_be_a_loss_is_called_one(tmp_path):
    pytest.importorskip("lightning")
    experiments = {name: experiment(name) for name in ("ReturnsItsAccuracy", "LogsNothing")}
    study = sharded_study(tmp_path, {"pairs": POINTS}, experiments)
    logged, bare = (train_here(study, name)["metrics"] for name in experiments)
    assert "validation_accuracy" in logged
    assert "validation_loss" not in logged
    assert bare["validation_loss"] > 0


def test_a_loaded_module_is_in_its_last_epoch(tmp_path):
    pytest.importorskip("lightning")
    given = experiment("ReturnsItsAccuracy") | {"global_batch": 10}
    study = sharded_study(tmp_path, {"pairs": POINTS}, {"e": given})
    assert train_here(study)["metrics"]["test_epoch"] == 5
    assert load_model(study.run("e").folder).current_epoch == 5


def test_nested_items_are_collated_as_a_dataloader_does(lab):
    from lightning_modules import Classifier

    from everyrank.data.sources.custom.values import fields_of
    from everyrank.tasks.lightning.task import LightningTask

    items = [((x, x + 1), {"n": 3, "name": "a", "in": {"x": x}}) for x in torch.rand(3, 2)]
    task = LightningTask(lab.run("cycle").settings, {}, Classifier)
    ours, _ = task.make_batch([fields_of(item, ()) for item in items], True)
    theirs = default_collate(items)
    assert ours[1].pop("name") == theirs[1].pop("name")
    torch.testing.assert_close(ours, theirs)


def test_a_dict_of_predictions_gives_columns(lab):
    from lightning_modules import LogsNothing

    from everyrank.tasks.lightning.task import LightningTask

    task = LightningTask(lab.run("cycle").settings, {"classes": ["a", "b"]}, LogsNothing)
    (row,) = task.predict(task.build_model(), (torch.tensor([[0.0, 2]]), 1))
    assert (row["prediction"], row["twice"].tolist()) == ("b", [0, 4])


@pytest.mark.parametrize("form", ["logits", "softmax", "argmax"])
def test_predictions_name_their_classes(lab, form):
    from lightning_modules import Classifier

    from everyrank.tasks.lightning.task import LightningTask

    task = LightningTask(lab.run("cycle").settings, {"classes": ["a", "b", "c"]}, Classifier)
    logits = torch.tensor([[0.0, 2, 1]])
    outputs = logits if form == "logits" else getattr(logits, form)(1)
    (row,) = task.predict(lambda _: outputs, (logits, 1))
    assert row["prediction"] == "b"
    assert row.get("probability") == (
        None if form == "argmax" else pytest.approx(0.66524, abs=1e-5)
    )


def test_any_metric_of_torchmetrics_is_that_of_the_whole_split():
    metrics = pytest.importorskip("torchmetrics")
    from everyrank.tasks.lightning.logging import Logged, merged, metric_name

    class Own(metrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("worst", torch.tensor(0.0), "max")

        def update(self, found, wanted):
            self.worst = self.worst.max((found - wanted).abs().max())

        def compute(self):
            return self.worst

    torch.manual_seed(0)
    batches = [(torch.rand(rows), torch.rand(rows)) for rows in (8, 8, 3)]
    for make in (
        Own,
        metrics.PearsonCorrCoef,
        metrics.SpearmanCorrCoef,
        metrics.R2Score,
        lambda: metrics.image.PeakSignalNoiseRatio(data_range=1.0),
        lambda: 2 * metrics.MeanAbsoluteError(),
    ):
        whole, metric, copies, states = make(), make(), {}, []
        for batch in batches:
            whole.update(*batch)
            log = Logged(metric, len(batch[0]))
            metric(*batch)
            log("x/val", metric)
            states += log.for_evaluation(copies)["x"]
        for _ in range(2):
            torch.testing.assert_close(merged(copies["x"], states), whole.compute())
    assert [metric_name(name) for name in ("Loss/val", "val_acc")] == ["loss", "accuracy"]
