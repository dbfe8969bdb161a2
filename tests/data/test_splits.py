"""Splits by group, time and class, folds, and the audit's checks of them."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import checks_of, messages_in, shard, sharded_study
from PIL import Image

from everyrank import ShardDataset
from everyrank.data.audit.job import audit_dataset
from everyrank.data.shards.codec import GROUP, STRATUM
from everyrank.data.shards.manifest import Manifest
from everyrank.data.sources import shares, splits
from everyrank.data.sources.dates import chronological_ranks
from everyrank.data.sources.duplicates import SampleHashes
from everyrank.data.sources.split_checks import check_split
from everyrank.data.sources.split_checks import tested_once as check_tested_once
from everyrank.data.sources.split_settings import Split
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.storage import sha256_of


def visits(folder, rows=120):
    dice = np.random.RandomState(0)
    frame = pd.DataFrame({"x": np.arange(rows), "gappy": dice.randn(rows).round(3)})
    frame.loc[::7, "gappy"] = np.nan
    frame["Patient"] = [f"{n:03}" for n in dice.randint(0, 30, rows)]
    frame["day"] = pd.Timestamp(2023, 12, 20) + pd.to_timedelta(dice.randint(0, 25, rows), "D")
    frame["town"] = ["rare", *dice.choice(["a", "b"], rows - 1)]
    frame["label"] = (dice.rand(rows) < 0.25) * 1
    frame.to_csv(folder / "v.csv", index=False, date_format="%d/%m/%Y")
    return frame


def table(folder, **split):
    unused = [name for name in ("patient", "day") if name not in split.values()]
    settings = {"categories": ["town"], "missing": "mean", "ignore": unused, "split": split}
    settings["allow"] = ["id_column"]  # The tests know each row by its x.
    return {"kind": "table", "source": folder / "v.csv", "audit": {"workers": 0}} | settings


def rows_of(frame, samples):
    return frame.iloc[[int(sample["features"][0]) for sample in samples]]


def audit(study):
    return checks_of(audit_dataset(study.datasets["d"], study.layout.data("d"))[0])


def assign(keys, split):
    own = np.arange(len(keys[GROUP]), dtype=np.uint64)
    rows = {"identity": own, "split": np.full(len(own), splits.UNASSIGNED, np.uint8)}
    hashes = SampleHashes(own, own, splits.groups_of(keys[GROUP]), 0)
    return splits.Splitter(
        np.rec.fromarrays(rows.values(), names=[*rows]), keys, hashes, split
    ).assign()


@pytest.mark.parametrize("seed", range(40))
def test_groups_strata_and_folds_hold_for_any_data(seed):
    dice = np.random.RandomState(seed)
    count, folds = dice.randint(60, 400), [None, 2, 5, 7][seed % 4]
    has_groups = seed % 3 > 0
    groups = np.r_[:20, dice.zipf(1.3, count - 20) % 70] if has_groups else np.arange(count)
    labels = dice.choice(4, count, p=dice.dirichlet([1] * 4))
    split = Split(group_by="g", stratify=True, folds=folds, validation=0.2, seed=seed)
    keys = {GROUP: list(map(str, groups)), STRATUM: list(map(str, labels))}
    assignments = assign(keys, split)
    for chosen in assignments:
        assert set(chosen) == {0, 1, 2}
        assert len(set(zip(groups, chosen, strict=True))) == len(set(groups))
        if not has_groups:
            tested = np.bincount(labels[chosen == splits.TEST], minlength=4)
            assert (
                np.abs(tested - split.shares["test"] * np.bincount(labels, minlength=4)).max() < 1
            )
    if folds:
        sizes = (np.array(assignments) == splits.TEST).sum(1)
        assert ((np.array(assignments) == splits.TEST).sum(0) == 1).all()
        assert has_groups or np.ptp(sizes) <= 1
        assert check_tested_once(assignments, split, 0)["passed"]
    checks = check_split(split, keys, assignments, np.bincount(groups).max())
    assert all(check["passed"] for check in checks)
    other = assign(keys, split.model_copy(update={"seed": seed + 1}))
    assert (np.array(other) != assignments).any()


def test_stratified_group_folds_are_as_even_as_scikit_learns():
    from sklearn.model_selection import StratifiedGroupKFold

    def spread(fold_of):
        return np.std([labels[fold_of == fold].mean() for fold in range(5)])

    ours, theirs = [], []
    for seed in range(5):
        dice = np.random.RandomState(seed)
        groups = dice.randint(0, 60, 500)
        labels = (dice.rand(500) < dice.rand(60)[groups] ** 3) * 1
        ours.append(spread(shares.balanced(groups.astype(np.uint64), labels, [0.2] * 5, seed)))
        fold_of = np.zeros(500)
        for fold, (_, test) in enumerate(StratifiedGroupKFold(5).split(labels, labels, groups)):
            fold_of[test] = fold
        theirs.append(spread(fold_of))
    assert np.mean(ours) < np.mean(theirs) + 0.01


@pytest.mark.parametrize("seed", range(20))
def test_each_split_is_later_than_the_last_and_none_is_empty(seed):
    dice = np.random.RandomState(seed)
    sizes = dice.choice([1, 2, 500], dice.randint(3, 9))
    moments = dice.permutation(np.repeat(np.arange(len(sizes)), sizes))
    chosen = shares.in_order(moments, [0.7, 0.1, 0.2])
    assert moments[chosen == 0].max() < moments[chosen == 1].min()
    assert moments[chosen == 1].max() < moments[chosen == 2].min()


@pytest.mark.parametrize(
    "in_order",
    [
        ["9", "10", "1.1e1", "1700000000000000001", "1700000000000000002"],
        ["2023-12-31", "2024-01-02", "2024-1-10", "2024/02/01 08:00"],
        ["31/12/2023", "2/1/2024", "10.01.2024", "01-02-2024 09:30"],
        ["12/31/2023", "1/2/2024 9:00 AM", "1/2/2024 1:00 PM", "2/1/2024"],
        ["12/31/99", "1/2/00", "2/1/00"],
        ["Dec 31, 2023", "2 January 2024", "10-Jan-24", "Feb 2024", "2024-Q2"],
        ["2024-01-01T10:00+05:00", "2024-01-01T06:00Z", "2024-01-01 02:00-05:00"],
        ["20231231", "20240101"],
        ["2023-11", "2023-12", "2024-01"],
        ["01/01/2024", "02/02/2024"],
    ],
)
def test_dates_as_people_write_them(in_order):
    ranks = chronological_ranks(in_order[::-1], None)
    assert ranks.tolist() == list(range(len(in_order)))[::-1]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/02/2024", "02/01/2024"], "more than one way.*date_format"),
        (["13/01/2024", "01/13/2024"], "not a date like the others"),
        (["31122023", "01012024"], "dates with the year last"),
        (["12.2023", "1.2024"], "dates with the year last"),
        (["1,250", "2,100"], "'1,250' is not a date"),
        (["Dec 30", "Jan 2"], "'Dec 30' is not a date"),
        (["2024-01-01", "soon"], "'soon' is not a date"),
        (["2024-01-01", "2024-01-01T06:00Z"], "has a time zone"),
    ],
)
def test_an_unclear_date_is_not_guessed(texts, message):
    with pytest.raises(DataError, match=message):
        chronological_ranks(texts, None)
    assert chronological_ranks(["01/02/2024", "02/01/2024"], "%d/%m/%Y").tolist() == [1, 0]


def test_a_table_is_split_by_group_and_by_time(tmp_path):
    frame = visits(tmp_path)
    record, parts = shard(tmp_path, **table(tmp_path, group_by="patient"))
    train, test = (rows_of(frame, parts[name]) for name in ("train", "test"))
    assert set(train.Patient).isdisjoint(test.Patient) and abs(len(test) - 24) < 4
    assert record["info"]["columns"][:3] == ["x", "gappy", "town=a"]
    _, parts = shard(tmp_path, **table(tmp_path, order_by="day"))
    train, test = (rows_of(frame, parts[name]) for name in ("train", "test"))
    assert train.day.max() < test.day.min() and abs(len(test) - 24) < 6


@pytest.mark.parametrize("level", [2, -1, "folder"])
def test_files_are_grouped_by_a_folder_level(tmp_path, level):
    for number in range(30):
        path = tmp_path / f"scans/{'ab'[number % 2]}/patient{number % 5}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(path)
    dataset = {"kind": "images", "source": tmp_path / "scans"}
    _, parts = shard(tmp_path, **dataset, split={"group_by": level})
    assert list(Counter(s["source"].split("/")[1] for s in parts["test"]).values()) == [6]
    with pytest.raises(DataError, match="has no folder at level 3"):
        shard(tmp_path, **dataset, split={"group_by": 3})


def test_records_are_grouped_by_a_field_inside_a_field(tmp_path):
    records = [{"text": f"note {n}", "meta": {"author": n % 5}} for n in range(30)]
    (source := tmp_path / "notes.jsonl").write_text("\n".join(map(json.dumps, records)))
    _, parts = shard(tmp_path, kind="text", source=source, split={"group_by": "meta.author"})
    assert list(Counter(int(s["text"][5:]) % 5 for s in parts["test"]).values()) == [6]
    with pytest.raises(DataError, match=r"has no field 'metta' for split\.group_by; did you mean"):
        shard(tmp_path, kind="text", source=source, split={"group_by": "metta"})


def test_folds_share_their_shards_and_fit_on_their_own_training_part(tmp_path):
    frame = visits(tmp_path)
    dataset = table(tmp_path, folds=4, group_by="patient", stratify=True, validation=0.2)
    study = sharded_study(tmp_path, {"d": dataset})
    data, tested, with_rare = study.layout.data("d"), [], 0
    assert [path.parent.name for path in data.rglob("*.tar.zst")] == ["all"]
    for folder in sorted(data.glob("fold-*")):
        record = json.loads((folder / "dataset.json").read_text())
        parts = {name: list(ShardDataset(folder / name)) for name in record["splits"]}
        train, validation, test = (rows_of(frame, samples) for samples in parts.values())
        assert sum(part.Patient.nunique() for part in (train, validation, test)) == 30
        assert abs(len(validation) - 0.2 * (120 - len(test))) < 4
        towns, fill = sorted(set(train.town)), train.gappy.mean()
        assert record["info"]["categories"] == {"town": towns}
        assert record["info"]["mean"][:2] == pytest.approx([train.x.mean(), fill], abs=1e-6)
        expected = np.c_[test.x, test.gappy.fillna(fill), test.town.to_numpy()[:, None] == towns]
        np.testing.assert_allclose([s["features"] for s in parts["test"]], expected, atol=1e-6)
        assert ("rare" in towns) != any("training lacks" in w for w in messages_in(record))
        tested, with_rare = [*tested, *test.x], with_rare + ("rare" in towns)
    assert sorted(tested) == list(range(120)) and with_rare < 4
    checks = audit(study)
    assert {"groups_apart", "stratified", "tested_once"} <= checks.keys()
    assert all(check["passed"] for check in checks.values())


def move_to_training(folder, is_moved):
    """Plant a leak, with an index and a manifest that agree with each other."""
    test, train = (np.load(folder / name / "index.npy") for name in ("test", "train"))
    moved = np.array(
        [is_moved(n, sample) for n, sample in enumerate(ShardDataset(folder / "test"))]
    )
    for name, index in {"test": test[~moved], "train": np.r_[train, test[moved]]}.items():
        np.save(path := folder / name / "index.npy", index)
        changes = {"samples": len(index), "index_sha256": sha256_of(path)}
        replace(Manifest.read(folder / name), **changes).write(folder / name)


@pytest.mark.parametrize(
    ("split", "is_moved", "failed"),
    [
        ({"group_by": "patient"}, lambda n, _: n % 2 == 0, {"groups_apart", "tested_once"}),
        ({"stratify": True}, lambda _, s: s["label"] == 1, {"stratified", "tested_once"}),
    ],
)
def test_the_audit_finds_a_leak_in_a_fold(tmp_path, split, is_moved, failed):
    visits(tmp_path)
    study = sharded_study(tmp_path, {"d": table(tmp_path, folds=2, **split)})
    move_to_training(study.layout.data("d") / "fold-2", is_moved)
    assert {name for name, check in audit(study).items() if not check["passed"]} == failed


def test_the_audit_finds_training_samples_from_the_future(tmp_path):
    visits(tmp_path)
    study = sharded_study(tmp_path, {"d": table(tmp_path, order_by="day")})
    assert "train 20/12/2023 to" in audit(study)["in_time_order"]["detail"]
    assert audit(study)["in_time_order"]["passed"]
    data = study.layout.data("d")
    for old, new in (("train", "spare"), ("test", "train"), ("spare", "test")):
        (data / old).rename(data / new)
    assert not audit(study)["in_time_order"]["passed"]


def test_a_sources_own_split_has_to_keep_the_groups_apart(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/train.csv").write_text("x,who,label\n1,ann,0\n2,bo,1\n")
    (tmp_path / "s/test.csv").write_text("x,who,label\n3,bo,0\n")
    with pytest.raises(DataError, match="1 of 2 groups by 'who' are in several splits: 'bo'"):
        shard(tmp_path, kind="table", source=tmp_path / "s", split={"group_by": "who"})


@pytest.mark.parametrize(
    ("split", "settings", "message"),
    [
        (
            {"group_by": "patients"},
            {},
            "no column 'patients' for the split; did you mean 'patient'",
        ),
        ({"group_by": "patient", "folds": 31}, {}, "30 groups by 'patient', too few for 31 folds"),
        ({"group_by": "gappy"}, {}, "v.csv, row 1: has no value in 'gappy'"),
        ({"group_by": "town"}, {}, "'town', so it is not a feature"),
        ({"stratify": True}, {"label_type": "number"}, "a sample has no class"),
        ({"folds": 3, "test": 0.2}, {}, "folds decides the shares"),
        ({"stratify": True, "order_by": "day"}, {}, "order_by leaves no choice of classes"),
        ({"folds": 30, "order_by": "day"}, {}, "25 different values, too few for 31 periods"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(tmp_path, split, settings, message):
    visits(tmp_path)
    with pytest.raises((DataError, StudyError), match=message):
        shard(tmp_path, **table(tmp_path, **split) | settings)
