"""`load_model`, `everyrank predict` and `everyrank evaluate`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, flip_byte, on_ranks, sharded_study, train_here, write_idx
from PIL import Image
from safetensors.torch import load_file
from using_lab import CLASSES, CNN, MLP, command, predictions, scores, trained, write_pictures

from everyrank import EveryrankError, ShardDataset, collate, load_model

OWN = """
import torch
from torch import nn
from everyrank import DatasetKind, FineTuningTask, Item, Reader, Source, Task

class Count(FineTuningTask):
    saves_frozen_weights = False

    def build_model(self):
        return nn.Sequential(nn.Embedding(99, 4).requires_grad_(False), nn.LazyLinear(1))

    def make_batch(self, samples, training):
        return torch.tensor([len(sample["question"]) for sample in samples])

    def loss(self, model, batch):
        return model(batch).square().sum()

class Says(Count):
    def predict(self, model, batch):
        return [{"prediction": n, "output": out} for n, out in zip(batch, model(batch))]

class Forgets(Says):
    def predict(self, model, batch):
        return super().predict(model, batch)[1:]

class Lines(DatasetKind):
    implementation = "own.py:Fitting"

class Fitting(Reader):
    def open_files(self, files):
        return Source(Item({"question": "x" * n}) for n in range(1, 20))

    def fit_to_training(self, train):
        return dict
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_pictures(folder / "source/train")
    write_pictures(folder / "source/test", seed=1)
    write_pictures(folder / "source/test", CLASSES[:1], 2, seed=2, names=CLASSES[1:2])  # Mistakes.
    dataset = {"kind": "images", "source": folder / "source"}
    return folder / "source", *trained(folder, dataset, CNN | {"keep_best": True})


def homes(count=60):
    random = np.random.RandomState(0)
    frame = pd.DataFrame({"Id": [f"{n:03}" for n in range(count)], "area": random.rand(count)})
    frame["town"] = random.choice(["Ely", "Bath", "York"], count)
    frame["price"] = 100 * frame["area"] + 50 * (frame["town"] == "York")
    frame.loc[3, "area"] = None
    return frame


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prices")
    homes().to_csv(folder / "homes.csv", index=False)
    dataset = {"kind": "table", "source": folder / "homes.csv", "label": "price", "ignore": ["id"]}
    dataset |= {"label_type": "number", "categories": ["town"], "missing": "mean"}
    return folder / "homes.csv", *trained(folder, dataset, MLP)


def test_a_loaded_model_has_the_runs_accuracy_and_moves_no_generator(photos, tmp_path):
    _, run, result = photos
    alone, before = shutil.copytree(run, tmp_path / "run"), torch.get_rng_state()
    model, batch = load_model(alone), collate(list(ShardDataset(result["data"] + "/test")))
    assert torch.equal(before, torch.get_rng_state())
    assert model.dataset_info["classes"] == sorted(CLASSES)
    right = model(batch["image"]).argmax(1) == batch["label"]
    assert right.double().mean() == result["metrics"]["test_accuracy"] == 16 / 18


@pytest.mark.parametrize("kept", ["best", "ema"])
def test_other_weights_load_from_their_subfolder(photos, tmp_path, kept):
    run = shutil.copytree(photos[1], tmp_path / "run")
    (run / "best").rename(run / kept)
    stored = load_file(run / kept / "model.safetensors")
    torch.testing.assert_close(load_model(run / kept).state_dict(), stored, rtol=0, atol=0)


def test_what_is_no_whole_run_is_refused(photos, tmp_path):
    run = shutil.copytree(photos[1], tmp_path / "e/run")
    with pytest.raises(EveryrankError, match=f"is not a finished run.*Did you mean {run}"):
        load_model(tmp_path)
    with pytest.raises(EveryrankError, match="ema/ with ema"):
        load_model(run / "ema")
    flip_byte(run / "model.safetensors", -1)
    with pytest.raises(EveryrankError, match="does not have the hash"):
        load_model(run)


def test_a_run_of_the_last_release_finds_its_data_by_fingerprint(tmp_path):
    results = shutil.copytree(ROOT / "tests/released/7ebf85f/results", tmp_path / "results")
    run = results / "runs/finished/default"
    assert load_model(run / "best").dataset_info["classes"] == ["0", "1"]
    found = scores(run, "demo-table", "--split", "test")
    assert (found["samples"], found["loss"]) == (3, pytest.approx(0.8849237958590189))
    shutil.copy(results / "data/images/dataset.json", results / "data/rows")
    with pytest.raises(EveryrankError, match="holds other data now"):
        load_model(run)


def test_predictions_and_scores_of_the_test_files_are_the_runs(photos, tmp_path):
    source, run, result = photos
    rows = predictions(run, source / "test", tmp_path / "out.csv")
    assert list(rows[0])[:4] == ["file", "prediction", "probability", "probability_-1"]
    assert {row["prediction"] for row in rows} == {"-1", "'=cat", "007"}
    right = [row["file"].lstrip("'").startswith(row["prediction"].lstrip("'")) for row in rows]
    assert np.mean(right) == result["metrics"]["test_accuracy"]
    expected = {key: result["metrics"][f"test_{key}"] for key in ("loss", "accuracy", "samples")}
    assert expected.items() <= scores(run, source / "test").items()
    assert "36 found = 18 used + 18 outside the test split" in command("evaluate", run, source)
    assert scores(run, source, "--split", "all")["whole_samples"] == 36


def test_pictures_of_one_class_and_of_another_form_keep_the_runs_numbering(photos, tmp_path):
    new = write_pictures(tmp_path / "new", CLASSES[1:2], scale=3, seed=5)
    for path in new.glob("*/*.png"):
        Image.open(path).convert("RGB").save(path)
    assert scores(photos[1], new)["accuracy"] == 1
    loose = shutil.make_archive(tmp_path / "loose", "zip", new / "=cat")
    rows = predictions(photos[1], loose, tmp_path / "out.csv")
    assert [(row["file"], row["prediction"]) for row in rows] == [
        (f"{number}.png", "'=cat") for number in range(6)
    ]
    (new / "=cat/truth.csv").write_text("".join(f"{n}.png,007\n" for n in range(6)))
    assert scores(photos[1], new / "=cat", "--set", "labels=truth.csv")["accuracy"] == 0


def test_no_picture_is_dropped_in_silence(photos, tmp_path):
    run, new, out = photos[1], write_pictures(tmp_path / "new"), tmp_path / "out.csv"
    (new / "007").rename(new / "dog")
    with pytest.raises(EveryrankError, match="6 samples are of classes that the run does not have"):
        scores(run, new, "--set", "on_bad_file=skip")
    (new / "cut.png").write_bytes((new / "dog/0.png").read_bytes()[:60])
    (new / "notes.txt").write_text("hello")
    with pytest.raises(EveryrankError, match=r"(?s)cut\.png.*--set KEY=VALUE"):
        predictions(run, new, out)
    assert not out.exists()
    said = command("predict", run, new, "--out", out, "--set", "on_bad_file=skip")
    assert all(part in said for part in ("notes.txt", "cut.png", "19 found = 18 used + 1 rejected"))


def test_idx_images_need_no_labels_and_take_the_runs_size(photos, tmp_path):
    write_idx(tmp_path / "new", "t10k", count=5)
    (tmp_path / "new/t10k-labels-idx1-ubyte").unlink()
    rows = predictions(photos[1], tmp_path / "new", tmp_path / "out.csv")
    assert [row["row"] for row in rows] == list("12345")


def test_deep_pictures_are_scaled_by_the_runs_range(photos, tmp_path):
    source = write_pictures(tmp_path / "deep")
    for path in source.glob("*/*.png"):
        Image.fromarray(np.asarray(Image.open(path)).astype(np.uint16) * 16).save(path)
    dim = Image.fromarray(np.asarray(Image.open(path)) // 4)
    dim.save(source / "007/dim.png")
    run, _ = trained(tmp_path, {"kind": "images", "source": source}, CNN | {"steps": 2})
    among = {row["file"]: row for row in predictions(run, source, tmp_path / "all.csv")}
    (alone,) = predictions(run, source / "007/dim.png", tmp_path / "one.csv")
    assert float(alone["probability"]) == pytest.approx(float(among["007/dim.png"]["probability"]))
    with pytest.raises(EveryrankError, match="not of 8 bits, and the run has no scale"):
        scores(photos[1], source)


def test_a_tables_rows_get_the_runs_columns_categories_and_filling(prices, tmp_path):
    source, run, result = prices
    assert scores(run, source)["rmse"] == result["metrics"]["test_rmse"]
    whole = predictions(run, source, tmp_path / "all.csv")
    assert [(row["row"], row["Id"]) for row in whole] == [
        (f"{n + 1}", f"{n:03}") for n in range(60)
    ]
    few = homes().iloc[2:5][["town", "area"]].rename(columns=str.upper).assign(note="=1+1")
    few.to_csv(tmp_path / "few.csv", index=False, sep=";", decimal=",")
    few.to_parquet(tmp_path / "few.parquet")
    for name in ("few.csv", "few.parquet"):
        rows = predictions(run, tmp_path / name, tmp_path / "out.csv")
        assert [float(row["prediction"]) for row in rows] == pytest.approx(
            [float(row["prediction"]) for row in whole[2:5]]
        )
        assert rows[0]["note"] == "'=1+1"


def test_a_table_that_does_not_fit_is_refused_or_flagged(prices, tmp_path):
    run, new, out = prices[1], tmp_path / "new.csv", tmp_path / "out.csv"
    new.write_text("town,size\nEly,1\n")
    with pytest.raises(EveryrankError, match="lacks columns that the run was trained on: 'area'"):
        predictions(run, new, out)
    new.write_text("town,area\nEly,big\nLeeds,0.5\n")
    with pytest.raises(EveryrankError, match="line 2: 'big' in column 'area'"):
        predictions(run, new, out)
    said = command("predict", run, new, "--out", out, "--set", "on_bad_file=skip")
    assert "a value in the column 'town' that training lacks" in said
    assert pd.read_csv(out)["row"].tolist() == [2]
    with pytest.raises(EveryrankError, match="is part of the source"):
        predictions(run, new, new)
    with pytest.raises(EveryrankError, match="lable"):
        scores(run, new, "--set", "lable=x")


def test_two_classes_from_a_file_without_header_or_labels(tmp_path):
    values = np.random.RandomState(0).randn(60).round(2)
    (tmp_path / "all.csv").write_text("".join(f"{'no' if x < 0 else 'yes'},{x}\n" for x in values))
    dataset = {"kind": "table", "source": tmp_path / "all.csv", "header": False, "label": "1"}
    run, _ = trained(tmp_path, dataset, MLP)
    (tmp_path / "new.csv").write_text("2.5\n-2.5\n")
    rows = predictions(run, tmp_path / "new.csv", tmp_path / "out.csv")
    assert [(row["prediction"], float(row["probability"]) > 0.9) for row in rows] == [
        ("yes", True),
        ("no", True),
    ]
    (tmp_path / "new.csv").write_text("yes,2.5\nyes,2\n")
    assert scores(run, tmp_path / "new.csv")["accuracy"] == 1


def own_run(folder, monkeypatch, task, kind="prompts"):
    (folder / "own.py").write_text(OWN)
    lines = [{"question": "x" * n, "answer": n} for n in range(1, 20)]
    (folder / "all.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        experiment = MLP | {"task": f"own.py:{task}", "steps": 2}
        return trained(folder, {"kind": kind, "source": "all.jsonl"}, experiment)


def test_an_own_task_is_used_from_another_folder_on_prompts_without_answers(tmp_path, monkeypatch):
    run, result = own_run(tmp_path, monkeypatch, "Says")
    found = scores(run, tmp_path / "all.jsonl", "--split", "test")
    assert found["loss"] == result["metrics"]["test_loss"]  # Frozen weights, which no file has.
    (tmp_path / "new.jsonl").write_text('{"question": "abc"}\n{"question": "a"}\n')
    rows = predictions(run, tmp_path / "new.jsonl", tmp_path / "out.csv")
    assert [(row["row"], row["prediction"]) for row in rows] == [("1", "3"), ("2", "1")]
    assert json.loads(rows[0]["output"]) == pytest.approx(load_model(run)(torch.tensor(3)).tolist())
    (tmp_path / "own.py").write_text(OWN.replace(".square()", ".abs()"))
    assert "own.py has changed since" in command("evaluate", run, tmp_path / "all.jsonl")
    (tmp_path / "own.py").write_text(OWN.replace("LazyLinear(1)", "Linear(4, 2)"))
    with pytest.raises(EveryrankError, match="2 of another shape"):
        load_model(run)
    (tmp_path / "own.py").unlink()
    with pytest.raises(EveryrankError, match="that file is not here"):
        load_model(run)


@pytest.mark.parametrize(
    ("task", "kind", "message"),
    [
        ("Count", "prompts", "Give the task a method predict"),
        ("Forgets", "prompts", "has to return a list of 8 dicts"),
        ("Says", "own.py:Lines", "give the reader a method fitted_before"),
    ],
)
def test_own_code_that_cannot_predict_is_refused(tmp_path, monkeypatch, task, kind, message):
    run, _ = own_run(tmp_path, monkeypatch, task, kind)
    with pytest.raises(EveryrankError, match=message):
        predictions(run, tmp_path / "all.jsonl", tmp_path / "out.csv")


def test_a_model_is_loaded_with_its_helper_as_it_is_on_the_disk(tmp_path):
    (tmp_path / "net.py").write_text(
        "from edited_layers import make\n"
        "from research_tasks import Annealed\n"
        "class Net(Annealed):\n"
        "    def build_model(self): return make()\n"
    )
    given = {"task": f"{tmp_path}/net.py:Net", "dataset": "rows", "steps": 1}
    helper, text = tmp_path / "edited_layers.py", "from torch import nn\ndef make(): return "
    helper.write_text(text + "nn.Sequential(nn.Linear(16, 2), nn.ReLU())")
    study = sharded_study(
        tmp_path, {"rows": {"kind": "table", "source": "demo-table"}}, {"e": given}
    )
    train_here(study)
    folder = study.run("e").folder
    assert type(load_model(folder)[1]).__name__ == "ReLU"
    helper.write_text(text + "nn.Sequential(nn.Linear(16, 2), nn.Sigmoid())")
    on_ranks(1, study, "e")
    assert type(load_model(folder)[1]).__name__ == "Sigmoid"
