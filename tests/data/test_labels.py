"""Labels that cannot be right."""

import pytest
from helpers import sharded_study, write_idx

from everyrank import ShardDataset
from everyrank.data.sources import labels
from everyrank.tasks.cnn.settings import Cnn
from everyrank.tasks.cnn.task import CnnTask
from everyrank.tasks.mlp.task import MlpTask
from everyrank.utils.errors import DataError


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["cat"], "one class"),
        (["cat", "Cat"], "differ only"),
        (["caf\u00e9", "cafe\u0301"], "differ only"),
        (["<=50K", "<=50K."], "differ only"),
        (["t-shirt", "T shirt"], "differ only"),
        (["cat", "dog", "N/A"], "missing label"),
        (["0", "1", "None"], "missing label"),
        (["rust", "mould", "rust|mould"], "lists of several"),
        (["rust", "mould", "mites", "rust mould", "mould rust"], "lists of several"),
        (["fire", "truck", "fire truck", "1", "5", "1,5", "tench, Tinca tinca"], None),
        (["-1", "1", "1.5", "15", "<=50K", ">50K", "A", "A+", "A-", "C", "C++", "C#"], None),
        (["None", "mild", "severe", "!", ".", ","], None),
    ],
)
def test_class_names(names, problem):
    found = labels.problems({"train": dict.fromkeys(names, 1)})
    assert [problem in sentence for sentence in found] == ([True] if problem else [])


@pytest.mark.parametrize("task", [CnnTask, MlpTask])
def test_sharding_warns_and_the_classifiers_refuse(tmp_path, task, capfd):
    write_idx(tmp_path / "images", "train", 10, classes=2)
    write_idx(tmp_path / "images", "t10k", 6, classes=3, seed=1)
    (tmp_path / "table").mkdir()
    (tmp_path / "table/train.csv").write_text("x,label\n" + "1,0\n2,1\n" * 5)
    (tmp_path / "table/test.csv").write_text("x,label\n" + "3,0\n4,1\n5,2\n" * 2)
    kind = "images" if task is CnnTask else "table"

    def review(**settings):
        dataset = {"kind": kind, "source": tmp_path / kind} | settings
        data = sharded_study(tmp_path, {"d": dataset}).layout.data("d")
        task(Cnn(task="cnn", dataset="d"), {}).review_data({"train": ShardDataset(data / "train")})

    with pytest.raises(DataError, match=r"(?s)2 samples are of '2'.*trust_labels: true"):
        review()
    output = capfd.readouterr().out
    assert "warning: d: not every class of the test split occurs in training" in output
    assert "train test 5 2 0 5 2 1 0 2 2" in " ".join(output.split())
    review(trust_labels=True)
