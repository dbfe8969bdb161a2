"""Runs on several datasets in given shares, and with balanced classes."""

from collections import Counter
from unittest.mock import patch

import pytest
from helpers import (
    checks_of,
    killed_after,
    replay_here,
    result_of,
    sharded_study,
    train_here,
    write_idx,
    write_study,
)

from everyrank import EveryrankError, load_study, load_tables
from everyrank.cli import main
from everyrank.core.ledger import DATASET_BITS, Ledger
from everyrank.data.shards.reader import ShardDataset
from everyrank.train import batches

MIXED = {"task": "mlp", "dataset": {"large": 0.7, "small": 0.3}, "steps": 12, "parity_steps": 0}
MIXED |= {"global_batch": 10, "micro_batch": 4, "checkpoint_every": 5, "check_repeatable": False}


def table(folder, name, rows, labels="ab", columns="x,y"):
    (folder / name).mkdir(parents=True)
    for split, count in (("train", rows), ("test", 4)):
        lines = (
            f"{n / 7},{(n + len(split)) ** 2 / rows},{labels[n % len(labels)]}"
            for n in range(count)
        )
        (folder / name / f"{split}.csv").write_text("\n".join([f"{columns},label", *lines]))
    return {"kind": "table", "source": folder / name}


def study_of(folder, small=None, **experiments):
    datasets = {
        "large": table(folder, "large", 40),
        "small": table(folder, "small", 9, **small or {}),
    }
    return sharded_study(folder, datasets, {n: MIXED | e for n, e in experiments.items()})


def drawn_by(study, name="e"):
    """Train, and return the dataset's number and the key of each row, in order."""
    drawn, record = [], Ledger.record

    def spy(ledger, used):
        drawn.extend(divmod(key, 1 << DATASET_BITS) for key, _, _ in used)
        record(ledger, used)

    with patch.object(Ledger, "record", spy):
        train_here(study, name)
    return drawn


def test_rows_come_in_their_shares_and_a_small_dataset_repeats_reshuffled(tmp_path, capsys):
    study = study_of(tmp_path, e={})
    main(["check", str(study.files[0])])
    plan = capsys.readouterr().out
    assert "small: 36 rows (30.0%), 4.00 epochs" in plan
    assert "large: 84 rows (70.0%), 2.10 epochs" in plan
    drawn = drawn_by(study)
    for rows in range(len(drawn) + 1):
        assert abs(sum(dataset for dataset, _ in drawn[:rows]) - 0.3 * rows) < 1
    small = [key for dataset, key in drawn if dataset]
    passes = [tuple(small[start : start + 9]) for start in range(0, 36, 9)]
    keys = sorted(ShardDataset(study.layout.data("small") / "train").index["key"])
    assert [sorted(one) for one in passes] == [keys] * 4
    assert len(set(passes)) == 4


def test_the_ledger_and_the_metrics_are_kept_for_each_dataset(tmp_path):
    study = study_of(tmp_path, e={})
    result = train_here(study)
    assert "large: 84 of 84; small: 36 of 36" in checks_of(result)["exactly_once"]["detail"]
    scores = result["metrics"]
    assert scores["test_large_loss"] != scores["test_small_loss"]
    mean = (scores["test_large_loss"] + scores["test_small_loss"]) / 2
    assert scores["test_loss"] == pytest.approx(mean)
    main(["report", str(study.files[0])])
    ledger = load_tables(study.layout.root)["ledger"]
    assert ledger.groupby("dataset")["used"].sum().to_dict() == {"large": 84, "small": 36}


def test_a_fault_is_laid_to_its_dataset(tmp_path):
    study, read = study_of(tmp_path, e={}), batches._read

    def first_in_place_of_last(split, span):
        return read(split, span._replace(position=40) if span.position == 48 else span)

    with patch.object(batches, "_read", first_in_place_of_last):
        check = checks_of(train_here(study))["exactly_once"]
    assert not check["passed"]
    assert check["detail"].endswith("large: 84 of 84; small: 36 of 36, with faults")


def test_shares_change_at_a_step_and_a_resume_keeps_the_hash(tmp_path):
    annealed = {"dataset": "large", "shares_from_step": {4: {"small": 1, "large": 1}}}
    study = study_of(tmp_path, e=annealed, killed=annealed)
    datasets = [dataset for dataset, _ in drawn_by(study)]
    assert (sum(datasets[:30]), sum(datasets[30:])) == (0, 45)
    with killed_after(5):
        train_here(study, "killed")
    resumed = train_here(study, "killed")
    assert resumed["resumed_from_step"] == 5
    assert resumed["weights_sha256"] == result_of(study, "e")["weights_sha256"]
    assert checks_of(resumed)["exactly_once"] == checks_of(result_of(study, "e"))["exactly_once"]


def test_shares_are_swept_and_the_order_of_their_names_changes_nothing(tmp_path):
    swept = {"sweep": {"dataset.small": [0.3, 0.7]}}
    study = study_of(
        tmp_path, e=swept, turned={"dataset": {"small": 3, "large": 7}, "keep_best": True}
    )
    few, many = (train_here(study, "e", run.name) for run in study.runs_of("e"))
    assert "small: 60 of 60" in checks_of(many)["exactly_once"]["detail"]
    assert train_here(study, "turned")["weights_sha256"] == few["weights_sha256"]


def test_balance_draws_each_class_equally_often(tmp_path):
    study = study_of(tmp_path, {"labels": "aaaaaaabc"}, e={"dataset": "small", "balance": True})
    labels = {
        int(s["__key__"]): int(s["label"])
        for s in ShardDataset(study.layout.data("small") / "train")
    }
    uses = Counter(key for _, key in drawn_by(study))
    assert Counter(labels[key] for key in uses.elements()) == {0: 40, 1: 40, 2: 40}
    assert sorted(uses.values()) == [5, 5, 6, 6, 6, 6, 6, 40, 40]
    assert checks_of(result_of(study, "e"))["exactly_once"]["passed"]


@pytest.mark.parametrize(
    ("small", "message"),
    [
        ({"labels": "ac"}, "classes: only large has b; only small has c"),
        ({"columns": "x,z"}, "only large has y; only small has z"),
        ({"columns": "y,x"}, "they are in another order"),
    ],
)
def test_datasets_that_disagree_are_refused_by_name(tmp_path, small, message):
    with pytest.raises(EveryrankError, match=f"large and small cannot be mixed.*{message}"):
        train_here(study_of(tmp_path, small, e={}))


def test_images_of_two_sizes_are_refused(tmp_path):
    for name, side in (("large", 12), ("small", 8)):
        write_idx(tmp_path / name, count=30, side=side)
    datasets = {name: {"kind": "images", "source": tmp_path / name} for name in MIXED["dataset"]}
    with pytest.raises(EveryrankError, match=r"large and small cannot be mixed.*shape"):
        train_here(sharded_study(tmp_path, datasets, {"e": MIXED | {"task": "cnn"}}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": {"large": 1, "smal": 1}}, "smal"),
        ({"dataset": {"large": 0}}, "a share above 0"),
        ({"dataset": {"large": -1, "small": 2}}, "dataset: should be greater .* found -1"),
        ({"shares_from_step": {13: {"small": 1}}}, "after the last, 12"),
    ],
)
def test_bad_shares_are_refused_before_any_job(tmp_path, keys, message):
    datasets = {name: {"kind": "table", "source": "demo-table"} for name in MIXED["dataset"]}
    with pytest.raises(EveryrankError, match=message):
        load_study(write_study(tmp_path, datasets, {"e": MIXED | keys}))


def test_a_mixture_is_reproduced_bundled_and_applied(tmp_path, monkeypatch, capsys):
    study = study_of(tmp_path, e={})
    train_here(study)
    replay_here(monkeypatch)
    monkeypatch.chdir(tmp_path)
    folder = str(study.run("e").folder)
    main(["bundle", folder, "--out", "run.zip", "--with-data"])
    for source in (folder, "run.zip"):
        capsys.readouterr()
        assert not main(["reproduce", source])
        assert result_of(study, "e")["weights_sha256"][:12] in capsys.readouterr().out
    main(["predict", folder, "small/test.csv", "--out", "found.csv"])
    assert len((tmp_path / "found.csv").read_text().splitlines()) == 5
    main(["evaluate", folder, "small"])
    assert "loss" in capsys.readouterr().out
