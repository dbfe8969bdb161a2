"""Tables as people save them, and regression."""

import csv
import io
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import (
    in_source_order,
    messages_in,
    on_ranks,
    records_of,
    result_of,
    shard,
    sharded_study,
)
from pyarrow import parquet

from everyrank import collate
from everyrank.tasks.mlp.settings import Mlp
from everyrank.tasks.mlp.task import MlpTask
from everyrank.utils.errors import BadFile, DataError

CLEAN = "a,b,label\n1.5,-2000,1\n0.25,3,0\n"
EXPECTED = [([1.5, -2000], 1), ([0.25, 3], 0)]


def read(folder, content, **settings):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    record, splits = shard(folder, kind="table", source=folder / "t.csv", **settings)
    return record, [(s["features"].tolist(), s["label"]) for s in in_source_order(splits)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "Mesures d'été\n\na;b;label\n1,5;-2.000;1\n0,25;3;0".encode(),
        "sep=;\na;b;label\n1.5;-2000;1\n;;\n0.25;3;0\n",
        '"A", "B", "Label"\n"1.5", "-2,000", 1.0\n\n2.5e-1, +3, 0\n',
        ",a,b,label,\n0,1.5,−2 000,1,\n1,.25,3.,0,\n",
        "label,a,b\n1,1.5,-2000\n# a note\nlabel,a,b\n0,0.25,3\n",
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, content):
    assert read(tmp_path, content)[1] == EXPECTED


def test_labels_may_be_text_and_columns_may_be_ignored(tmp_path):
    content = "id,x,kind\nr1,1,setosa\nr2,2,10\nr3,3,9\n"
    record, rows = read(tmp_path, content, label="kind", ignore=["id"])
    assert record["info"]["classes"] == ["9", "10", "setosa"]
    assert rows == [([1], 2), ([2], 1), ([3], 0)]


def test_bad_rows_are_named_by_line(tmp_path):
    content = CLEAN + "x,1,0\n1,,0\n1,2\n1,2,3,4\nnan,1,0\n1,2,\n1e99,1,0\n"
    with pytest.raises(DataError, match=r"t.csv, line 4: 'x' in column 'a'"):
        read(tmp_path, content)
    record, rows = read(tmp_path, content, on_bad_file="skip")
    assert rows == EXPECTED
    assert [r["file"] for r in record["rejected"]] == [f"t.csv, line {n}" for n in range(4, 11)]


def test_an_ambiguous_number_needs_the_decimal_setting(tmp_path):
    content = "a;label\n1,250;0\n2,500;1\n"
    with pytest.raises(DataError, match="line 2: 1,250 can be read in two ways"):
        read(tmp_path, content)
    assert read(tmp_path, content, decimal=",")[1][0] == ([1.25], 0)
    assert read(tmp_path, content, decimal=".")[1][0] == ([1250], 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,labels\n1,2,3\n", "did you mean 'labels'"),
        ("a,a,label\n1,2,3\n", "two columns are called 'a'"),
        ("a,label\n", "no usable table"),
        ("a,label\n" + "".join(f"1,{n}.5\n" for n in range(1001)), "1,001 different values"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)


def test_train_and_test_files_are_matched_by_column_name(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/test.csv").write_text("a,b,label\n1,2,0\n")
    (tmp_path / "s/train.csv").write_text("b,label,a\n4,1,3\n")
    _, splits = shard(tmp_path, kind="table", source=tmp_path / "s")
    assert [splits[name][0]["features"].tolist() for name in ("test", "train")] == [[1, 2], [3, 4]]


def test_files_named_for_their_splits_keep_them(tmp_path):
    (tmp_path / "s").mkdir()
    for name, first in (("iris_train.csv", 1), ("iris_test.csv", 3)):
        (tmp_path / "s" / name).write_text(f"x,label\n{first},0\n{first + 1},1\n")
    record, _ = shard(tmp_path, kind="table", source=tmp_path / "s")
    assert record["splits"] == {"train": 2, "test": 2}


@pytest.mark.parametrize("seed", range(30))
def test_no_row_vanishes_behind_stray_quotes(tmp_path, seed):
    dice = random.Random(seed)
    delimiter, rows = dice.choice(",;\t|"), [[str(n), str(n % 2), "ok"] for n in range(12)]
    for row in dice.sample(rows, dice.randint(1, 3)):
        row[2] = dice.choice(['"open', 'shut"', '"', '5" nail', f'"a{delimiter} b', '"a"'])
    path, header = tmp_path / "t.csv", ["n", "label", "note"]
    path.write_text("".join(delimiter.join(row) + "\n" for row in (header, *rows)))
    try:
        found = list(records_of(path))
    except DataError as error:
        line = int(str(error).partition("line ")[2].partition(":")[0])
        assert rows[line - 2][2].startswith('"')
        found = list(records_of(path, quotes="never"))
    assert len(found) == len(rows)
    assert all(isinstance(r, BadFile) or r["n"] == str(n) for n, r in enumerate(found))


@pytest.mark.parametrize("closed", ["", '"'])
def test_a_quote_in_the_header_hides_no_row(tmp_path, closed):
    content = f'x,label,"note\n0,0,a\n1,1,b{closed}\n' + "2,0,c\n" * 60
    with pytest.raises(DataError, match="line 1: a quote opens"):
        read(tmp_path, content)


def test_quoted_cells_may_span_lines(tmp_path):
    notes, text = ['one\ntwo, "three"\n\nfour', "plain", "a\n1,0,like a row"], io.StringIO()
    csv.writer(text).writerows([("x", "label", "note"), *((n, n % 2, notes[n]) for n in range(3))])
    with pytest.raises(DataError, match=r"line 7: .* closes only on line 8.*quotes: always"):
        read(tmp_path, text.getvalue(), ignore=["note"])
    rows = read(tmp_path, text.getvalue(), ignore=["note"], quotes="always")[1]
    assert rows == [([0], 0), ([1], 1), ([2], 0)]
    record, _ = read(tmp_path, 'x,label,note\n0,0,"a\nb"\n', ignore=["note"])
    assert "quoted cells span several lines, from line 2." in messages_in(record)[0]


@pytest.mark.parametrize("label", ["label", "oak", "elm", "5.5"])
def test_a_file_without_a_header_loses_no_row(tmp_path, label):
    content = "5.5,1.5,oak\n4.5,1.25,oak\n6.5,2.5,elm\n"
    with pytest.raises(DataError, match=r"has no header.*columns: "):
        read(tmp_path, content, label=label)
    expected = [([5.5, 1.5], 1), ([4.5, 1.25], 1), ([6.5, 2.5], 0)]
    assert read(tmp_path, content, columns=["a", "b", "label"])[1] == expected
    assert read(tmp_path, content, header=False, label=3)[1] == expected


def test_a_header_may_be_made_of_numbers(tmp_path):
    assert read(tmp_path, "0,1,label\n5,6,a\n")[1] == [([5, 6], 0)]
    assert read(tmp_path, "2.5,0.1,label\n5,6,a\n", header=True)[1] == [([5, 6], 0)]


def test_columns_may_differ_only_in_case(tmp_path):
    record, rows = read(tmp_path, "T,t,Y,y\n1,2,3,a\n", label="y", ignore=["t"])
    assert (record["info"]["columns"], rows) == (["T", "Y"], [([1, 3], 0)])


def test_markers_of_missing_labels_are_bad_rows(tmp_path):
    content = "x,label\n1,0\n2,NA\n3,1\n4,nan\n5,?\n"
    record, _ = read(tmp_path, content, on_bad_file="skip")
    assert (record["info"]["classes"], len(record["rejected"])) == (["0", "1"], 3)
    record, _ = read(tmp_path, content, on_bad_file="skip", missing_values=["?", "nan"])
    assert record["info"]["classes"] == ["0", "1", "NA"]


def test_one_message_names_every_text_column_and_the_settings_to_add(tmp_path):
    rows = (f"P{n},{'fm'[n % 2]},{n % 70 if n % 5 else ''},{n % 3}\n" for n in range(891))
    content = "Name,Sex,Age,label\n" + "".join(rows)
    with pytest.raises(DataError) as raised:
        read(tmp_path, content)
    assert len(str(raised.value).splitlines()) == 3
    assert all(s in str(raised.value) for s in ("categories: [sex]", "ignore: [name]", "missing: "))
    assert (
        len(read(tmp_path, content, categories=["sex"], ignore=["name"], missing="mean")[1]) == 891
    )


@pytest.mark.parametrize("missing", ["mean", "median", "zero"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_filling_and_categories_agree_with_pandas_on_the_training_split(tmp_path, missing, suffix):
    train = pd.DataFrame(
        {"x": [1, None, 2, 9.5], "town": ["b", "a", None, "b"], "y": [0.7, 2, 3, 4]}
    )
    test = pd.DataFrame({"x": [None, 1000], "town": ["a", "new"], "y": [50.0, 60]})
    (tmp_path / "s").mkdir()
    for name, frame in {"train": train, "test": test}.items():
        getattr(frame.set_axis(frame.index**2), f"to_{suffix}")(tmp_path / f"s/{name}.{suffix}")
    settings = {"label": "y", "label_type": "number", "categories": ["town"], "missing": missing}
    record, splits = shard(tmp_path, kind="table", source=tmp_path / "s", **settings)
    fill, info = 0 if missing == "zero" else train.x.agg(missing), record["info"]
    assert info["columns"] == ["x", "town=(missing)", "town=a", "town=b"]
    np.testing.assert_allclose(
        [s["features"] for s in splits["test"]], [[fill, 0, 1, 0], [1000, 0, 0, 0]], rtol=1e-6
    )
    assert [s["label"] for s in splits["train"]] == [0.7, 2, 3, 4]
    assert info["mean"][0] == pytest.approx(train.x.fillna(fill).mean())
    assert (info["label_mean"], info["label_std"]) == pytest.approx((2.425, train.y.std(ddof=0)))
    assert "1 held-out rows have a value in the column 'town'" in messages_in(record)[0]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a,b,label\n,1,0\n,2,1\n", {"missing": "mean"}, "'a' has no value in the training split"),
        ("a,b,label\n,1,0\n1,2,1\n", {}, "line 2: has no value in column 'a'; add  missing:"),
        ("a,label\n1,x\n", {"label_type": "number"}, "its label 'x' is not a usable number"),
        ("a,label\n1,x\n", {"categories": ["b"]}, "no column 'b' for categories"),
        (
            "a,label\n" + "".join(f"v{n},0\n" for n in range(1300)),
            {"categories": ["a"]},
            "more than",
        ),
        ("a,label\n" + "".join(f"1,v{n}\n" for n in range(1001)), {}, "at most 1000 classes"),
    ],
    ids=range(6),
)
def test_settings_that_do_not_fit_the_table(tmp_path, content, settings, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, **settings)


def test_categories_that_are_spelt_alike_are_pointed_out(tmp_path):
    content = "sex,label\nmale,0\nMale,1\nfemale,0\n"
    record, rows = read(tmp_path, content, categories=["sex"], split={"train": 1})
    assert [features for features, _ in rows] == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    assert "different categories: 'Male' and 'male'" in messages_in(record)[0]


def test_the_names_of_the_hubs_classes_are_used(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}
    table = pa.table({"x": [True, False, True], "label": [1, 0, -1]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "t.parquet")
    record, splits = shard(
        tmp_path, kind="table", source=tmp_path / "t.parquet", on_bad_file="skip"
    )
    assert record["info"]["classes"] == ["neg", "pos"]
    assert [(s["features"][0], s["label"]) for s in in_source_order(splits)] == [(1, 1), (0, 0)]
    assert record["rejected"] == [{"file": "t.parquet, row 3", "reason": "has no label"}]


def test_the_decimal_mark_is_one_choice_for_all_files(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/train.csv").write_text("a;label\n1,5;0\n")
    (tmp_path / "s/test.csv").write_text("a\tlabel\n1.250\t0\n")
    _, splits = shard(tmp_path, kind="table", source=tmp_path / "s")
    assert [splits[name][0]["features"][0] for name in ("train", "test")] == [1.5, 1250]
    (tmp_path / "s/test.csv").write_text("a;label\n1.25;0\n")
    with pytest.raises(
        DataError, match=r"1\.25 has a decimal point, and .*1,5 has a decimal comma"
    ):
        shard(tmp_path, kind="table", source=tmp_path / "s")


@pytest.mark.parametrize(
    ("values", "asks"),
    [
        ([25 + 3 * n for n in range(214)] * 2, True),
        ([0.31, 1.7, 2.25, 9.1], True),
        (list(range(100)) * 3, False),
        ([0.5, 1, 1.5] * 9, False),
        ([3, 5, 9] * 2, False),
    ],
)
def test_a_continuous_label_is_asked_about(tmp_path, values, asks):
    content = "x,label\n" + "".join(f"1,{value}\n" for value in values)
    if asks:
        with pytest.raises(DataError, match="label_type: number  for regression"):
            read(tmp_path, content)
    record, _ = read(tmp_path, content, label_type="class" if asks else None)
    assert len(record["info"]["classes"]) == len(set(values))


def homes(folder):
    dice = np.random.RandomState(0)
    frame = pd.DataFrame({"area": dice.uniform(40, 200, 200), "town": dice.choice(["a", "b"], 200)})
    frame["price"] = 3000 * frame.area + 1e5 * (frame.town == "a") + dice.normal(2e5, 1e4, 200)
    frame.to_parquet(folder / "homes.parquet")
    settings = {"label": "price", "label_type": "number", "categories": ["town"]}
    return {"kind": "table", "source": folder / "homes.parquet"} | settings


def test_rmse_and_r2_agree_with_their_definitions(tmp_path):
    record, splits = shard(tmp_path, **homes(tmp_path))
    task, batch = MlpTask(Mlp(task="mlp", dataset="d"), record["info"]), collate(splits["test"])
    with torch.no_grad():
        sums = task.evaluate(model := task.build_model(), batch)
        del sums["predictions"]
        errors = (model(batch["features"]) - batch["label"]).numpy()
    results = task.summarise({name: float(total) / 40 for name, total in sums.items()})
    assert results["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert results["r2"] == pytest.approx(
        1 - np.mean(errors**2) / batch["label"].numpy().var(), abs=1e-6
    )
    assert results.keys() == {"loss", "rmse", "r2"}


@pytest.mark.long
def test_mlp_learns_prices_under_each_way_of_splitting(tmp_path):
    base = {"task": "mlp", "dataset": "d", "global_batch": 32, "micro_batch": 8, "epochs": 10}
    ways = {"exact": {}, "fsdp": {"strategy": "fsdp"}, "split": {"tensor_parallel": 2}}
    experiments = {name: base | {"optimizer": {"lr": 1e-2}} | way for name, way in ways.items()}
    study = sharded_study(tmp_path, {"d": homes(tmp_path)}, experiments)
    on_ranks(2, study, *ways)
    for name in ways:
        result = result_of(study, name)
        assert result["metrics"]["test_r2"] > 0.98
        assert 7000 < result["metrics"]["test_rmse"] < 15_000
        assert all(check["passed"] for check in result["checks"])
