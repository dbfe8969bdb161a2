"""Labels that cannot be right, and held-out samples that occur in training."""

import numpy as np
import pytest
from helpers import messages_in, shard, sharded_study, write_idx

from everyrank import ShardDataset
from everyrank.data.sources import labels, splits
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
        task(None, {}).review_data({"train": ShardDataset(data / "train")})

    with pytest.raises(DataError, match=r"(?s)2 samples are of '2'.*trust_labels: true"):
        review()
    output = capfd.readouterr().out
    assert "warning: d: not every class of the test split occurs in training" in output
    assert "train test 5 2 0 5 2 1 0 2 2" in " ".join(output.split())
    review(trust_labels=True)


def test_repeated_rows_are_reported_and_can_be_kept_together(tmp_path):
    (tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{n},{n % 2}\n" for n in range(20)) * 2)
    for together in (False, True):
        split = {"keep_duplicates_together": together}
        record, parts = shard(tmp_path, kind="table", source=tmp_path / "t.csv", split=split)
        train, test = ([s["features"][0] for s in parts[name]] for name in ("train", "test"))
        leaked = sum(value in train for value in test)
        assert (leaked == 0) == together
        expected = [] if together else [f"{leaked} of 8 test samples also occur in training"]
        assert [warning.partition(".")[0] for warning in messages_in(record)] == expected


@pytest.mark.parametrize("seed", range(10))
def test_joined_identities_are_the_connected_components(seed):
    from scipy.sparse.csgraph import connected_components

    identities, contents = np.random.RandomState(seed).randint(0, 50, (2, 40)).astype(np.uint64)
    linked = (identities[:, None] == identities) | (contents[:, None] == contents)
    component, found = connected_components(linked)[1], splits.joined(identities, contents)
    assert ((found[:, None] == found) == (component[:, None] == component)).all()
