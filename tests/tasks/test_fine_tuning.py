"""`pretrained`, `augment` and `init_from` for images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    killed_after,
    messages_of,
    on_ranks,
    result_of,
    sharded_study,
    train_here,
    write_idx,
)
from safetensors.torch import save_file
from torch import nn
from torchvision import models
from torchvision.transforms import v2
from using_lab import CLASSES, CNN, trained, write_pictures

from everyrank import EveryrankError, load_model
from everyrank.report.methods import methods
from everyrank.report.study_results import StudyResults
from everyrank.tasks.cnn.settings import AUGMENTATIONS, Cnn
from everyrank.tasks.cnn.task import CnnTask
from everyrank.tasks.mlp.settings import Mlp
from everyrank.tasks.mlp.task import MlpTask
from everyrank.train.init_from import warm_start, warm_start_task

SMALL = "shufflenet_v2_x0_5"
INFO = {"classes": ["a", "b"], "shape": [8, 8, 1], "mean": [0.25], "std": [0.125]}
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def task_of(info=INFO, start=None, partial=False, **model):
    task = CnnTask(Cnn(task="cnn", dataset="d", model=model, init_partial=partial), info)
    task.starting_weights = start
    return task


@pytest.fixture(scope="module")
def theirs():
    return models.get_model(SMALL).eval()


def assert_is_theirs(model, theirs, mean, std):
    """All but the head computes what torchvision's network does after torchvision's scaling."""
    images = torch.randint(256, (2, 8, 8, 1), dtype=torch.uint8)
    assert model.network.fc.out_features == 2
    model.network.fc = theirs.fc
    scaled = v2.Normalize(mean, std)(images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255)
    torch.testing.assert_close(model.normalise(images), scaled)
    torch.testing.assert_close(model.network.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_torchvisions_weights_come_from_its_cache(theirs, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / Path(models.get_model_weights(SMALL).DEFAULT.url).name
    cached.parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), cached)
    assert_is_theirs(task_of(architecture=SMALL, pretrained=True).build_model(), theirs, *IMAGENET)
    torch.save({"weight": Trap(tmp_path / "ran")}, cached)
    with pytest.raises(EveryrankError, match="cannot be fetched or read"):
        task_of(architecture=SMALL, pretrained="IMAGENET1K_V1").build_model()
    assert not (tmp_path / "ran").exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_is_read_under_any_prefix_and_runs_no_code(theirs, tmp_path):
    path, own = tmp_path / "last.ckpt", ([0.1, 0.2, 0.3], [1.0, 2.0, 3.0])
    weights = {f"net.backbone.{name}": tensor for name, tensor in theirs.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, path)
    task = task_of(architecture=SMALL, pretrained=str(path), mean=own[0], std=own[1])
    assert_is_theirs(task.build_model(), theirs, *own)
    del weights["net.backbone.conv1.0.weight"]
    torch.save(weights, path)
    with pytest.raises(EveryrankError, match=r"1 missing: conv1\.0\.weight"):
        task.build_model()
    torch.save({"weight": Trap(tmp_path / "ran")}, path)
    with pytest.raises(EveryrankError, match="could run code"):
        task.build_model()
    assert not (tmp_path / "ran").exists()


def test_a_repository_gives_its_normalisation_and_the_run_outlives_it(theirs, tmp_path):
    folder, config = tmp_path / "model", {"mean": [0.5] * 3, "std": [0.25] * 3}
    folder.mkdir()
    save_file(theirs.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "resnetblur18"}))
    model = {"architecture": SMALL, "pretrained": str(folder), "resize": 16}
    with pytest.raises(EveryrankError, match="is a resnetblur18"):
        task_of(**model).build_model()
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    assert_is_theirs(task_of(**model).build_model(), theirs, **config)
    assert len(task_of(**model).settings.starting_files()) == 2
    dataset = {"kind": "images", "source": write_pictures(tmp_path / "source")}
    run, _ = trained(tmp_path, dataset, CNN | {"steps": 1, "model": model})
    shutil.rmtree(folder)
    assert load_model(run).normalise.std.tolist() == config["std"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"pretrained": "torchvision"}, "add architecture"),
        ({"architecture": SMALL, "pretrained": "weights/gone.pt"}, "gone.pt does not exist"),
        ({"augment": ["flp"]}, "did you mean 'flip'"),
    ],
)
def test_bad_keys_are_refused_before_any_job(tmp_path, model, message):
    write_idx(tmp_path / "source")
    with pytest.raises(EveryrankError, match=message):
        trained(tmp_path, {"kind": "images", "source": tmp_path / "source"}, CNN | {"model": model})


@pytest.mark.slow
def test_a_hub_model_is_pinned_and_loaded(tmp_path):
    name = "timm/resnet18.a1_in1k"
    dataset = {"kind": "images", "source": write_pictures(tmp_path / "source")}
    model = {"architecture": "resnet18", "pretrained": name}
    run, result = trained(tmp_path, dataset, CNN | {"steps": 1, "model": model})
    assert len(result["revisions"][name]) == 40
    loaded = load_model(run)
    assert loaded.normalise.mean.tolist() == pytest.approx(IMAGENET[0])
    assert loaded.network.bn1.num_batches_tracked > 1000


def batch_of(task, image, training, seed=0, count=40):
    torch.manual_seed(seed)
    return task.make_batch([{"image": image, "label": 0}] * count, training)["image"]


@pytest.mark.parametrize("entry", [*AUGMENTATIONS, {"RandomAffine": {"degrees": 30}}], ids=str)
def test_each_augmentation_is_seeded_differs_by_image_and_spares_held_out_ones(entry):
    image = np.random.RandomState(0).randint(1, 256, (8, 8, 1), np.uint8)
    task = task_of(augment=[entry])
    first = batch_of(task, image, True, count=12)
    assert torch.equal(first, batch_of(task, image, True, count=12))
    assert not torch.equal(first, batch_of(task, image, True, seed=1, count=12))
    assert len(first.unique(dim=0)) > 1
    assert (batch_of(task, image, False).numpy() == image).all()


def test_crop_and_flip_give_the_images_that_torchvisions_classes_do():
    image = np.random.RandomState(0).randint(1, 256, (8, 8, 3), np.uint8)
    ours = batch_of(
        task_of(INFO | {"shape": [8, 8, 3]}, augment=["crop", "flip"]), image, True, 0, 300
    )
    plain = v2.Compose([v2.RandomCrop(8, padding=1), v2.RandomHorizontalFlip()])
    theirs = torch.stack([plain(torch.tensor(image).permute(2, 0, 1)) for _ in range(300)])
    assert torch.equal(ours.unique(dim=0), theirs.permute(0, 2, 3, 1).unique(dim=0))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"RandomCrop": {"size": 4}}, "changes the images' shape"),
        ({"RandomCrop": {"side": 4}}, "cannot be applied"),
        ({"RandomCorp": {}}, "torchvision has no 'RandomCorp'"),
    ],
)
def test_a_transform_that_cannot_work_is_refused(entry, message):
    with pytest.raises(EveryrankError, match=message):
        batch_of(task_of(augment=[entry]), np.zeros((8, 8, 1), np.uint8), True)


@pytest.mark.slow
def test_one_hash_on_two_ranks_and_across_a_kill(theirs, tmp_path):
    save_file(theirs.state_dict(), tmp_path / "first.safetensors")
    model = {"architecture": SMALL, "pretrained": tmp_path / "first.safetensors", "resize": 40}
    model["augment"] = list(AUGMENTATIONS)
    tune = CNN | {"steps": 4, "micro_batch": 4, "checkpoint_every": 2, "model": model}
    tune |= {"parity_steps": 1, "check_repeatable": True}
    dataset = {"kind": "images", "source": write_pictures(tmp_path / "source", count=10)}
    study = sharded_study(tmp_path, {"d": dataset}, {"e": tune, "two": tune | {"world_size": 2}})
    with killed_after(2):
        train_here(study)
    resumed = train_here(study)
    on_ranks(2, study, "two")
    assert resumed["resumed_from_step"] == 2
    assert resumed["weights_sha256"] == result_of(study, "two")["weights_sha256"]
    assert all(check["passed"] for check in result_of(study, "two")["checks"])


def test_init_from_adds_or_removes_a_prefix_and_refuses_to_guess(tmp_path):
    path, source = tmp_path / "w.safetensors", task_of().build_model()
    weights = {name: value.contiguous() for name, value in source.network.state_dict().items()}
    for prefix in ("", "module.encoder."):
        save_file({prefix + name: value for name, value in weights.items()}, path)
        task = task_of(start=path)
        warm_start_task(task, model := task.build_model())
        torch.testing.assert_close(model.state_dict(), source.state_dict())
    twins = nn.ModuleDict({name: task_of().build_model().network for name in ("left", "right")})
    with pytest.raises(EveryrankError, match="fit the model in two ways"):
        warm_start(twins, path, True)
    save_file({f"other.{n}": v for n, v in nn.Linear(2, 2).state_dict().items()}, path)
    with pytest.raises(EveryrankError, match="nothing in"):
        warm_start(nn.ModuleDict({"layer": nn.Linear(2, 2)}), path, True)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    dataset = {"kind": "images", "source": write_pictures(folder / "source")}
    return trained(folder, dataset, CNN | {"steps": 1, "keep_best": True})[0]


def started(earlier, classes, partial=False):
    task = task_of(INFO | {"classes": classes}, earlier / "model.safetensors", partial)
    report = warm_start_task(task, model := task.build_model())
    return model.eval(), report


@pytest.mark.parametrize("order", [[2, 0, 1], [2, 1]])
def test_init_from_matches_classes_by_name(earlier, order):
    images = torch.randint(256, (4, 8, 8, 1), dtype=torch.uint8)
    model, report = started(earlier / "best", [sorted(CLASSES)[place] for place in order])
    torch.testing.assert_close(model(images), load_model(earlier)(images)[:, order])
    assert len(report["matched_by_class_name"]) == 2


def test_init_from_refuses_other_classes_or_starts_a_new_head(earlier):
    with pytest.raises(EveryrankError, match=r"this dataset's are x, y, z.*init_partial"):
        started(earlier, list("xyz"))
    model, _ = started(earlier, list("xyz"), partial=True)
    old, new = load_model(earlier).network.classifier, model.network.classifier
    assert torch.equal(old[1].weight, new[1].weight)
    assert not torch.equal(old[4].weight, new[4].weight)


def test_an_own_task_has_to_name_its_class_layer(earlier, monkeypatch):
    monkeypatch.setattr(CnnTask, "class_layer", lambda *_: None)
    with pytest.raises(EveryrankError, match="Give the task a method class_layer"):
        started(earlier, sorted(CLASSES)[::-1], partial=True)


def test_init_from_refuses_a_table_with_its_columns_in_another_order(tmp_path):
    run, _ = trained(tmp_path, {"kind": "table", "source": "demo-table"}, CNN | {"task": "mlp"})
    info = load_model(run).dataset_info
    task = MlpTask(Mlp(task="mlp", dataset="d"), info | {"columns": info["columns"][::-1]})
    task.starting_weights = run / "model.safetensors"
    with pytest.raises(EveryrankError, match="columns in the order x0, x1"):
        warm_start_task(task, task.build_model())


def test_dropout_beside_an_architecture_is_called_idle_and_floats_are_refused(tmp_path):
    write_idx(tmp_path / "images", count=20)
    images = {"images": {"kind": "images", "source": tmp_path / "images"}}
    cnn = {"task": "cnn", "dataset": "images", "steps": 1, "parity_steps": 0}
    with pytest.raises(EveryrankError, match=r"augment: belongs under model"):
        sharded_study(tmp_path, images, {"e": cnn | {"augment": ["flip"]}})
    cnn["model"] = {"architecture": "shufflenet_v2_x0_5", "dropout": [0.9, 0.9]}
    study = sharded_study(tmp_path, images, {"e": cnn})
    assert "model.dropout has no effect" in messages_of(train_here(study), "advice")[0]
    assert "dropout=" not in methods(StudyResults.gather(study), "e", None)
    with pytest.raises(EveryrankError, match=r"uint8 of shape \[batch, 12, 12, 1\]"):
        load_model(study.run("e").folder)(torch.rand(2, 12, 12, 1))
