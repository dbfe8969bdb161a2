"""A table's codes, large numbers and Parquet types arrive as their owners mean them."""

import csv
import json
import random
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import in_source_order, messages_in, records_of, shard, sharded_study, train_here
from pyarrow import parquet

from everyrank.data.sources.records.base import tidy
from everyrank.data.sources.table import numbers
from everyrank.inference.predicting import predict
from everyrank.utils.errors import DataError

WHOLE = {"kind": "table", "split": {"train": 1}}


def of_csv(folder, columns, **settings):
    pd.DataFrame(columns).to_csv(folder / "t.csv", index=False)
    return shard(folder, source=folder / "t.csv", **WHOLE | settings)


def of_parquet(folder, columns, **settings):
    parquet.write_table(pa.table(columns), folder / "t.parquet")
    return shard(folder, source=folder / "t.parquet", **WHOLE | settings)


def predictions(study, source):
    predict(study.run("e").folder, str(source), out := source.with_name("out.csv"), {})
    return list(csv.DictReader(out.read_text().splitlines()))


@pytest.mark.parametrize(
    "codes",
    [
        ["008.45", "8.45", "250.1", "250.10"],
        ["007", "7"],
        ["250", "250.0", "250.00", "250.10"],
        ["100000", "1E5"],
        ["12345678901234567", "12345678901234568"],
    ],
)
def test_codes_keep_their_spelling_and_stay_apart(tmp_path, codes):
    columns = {"x": range(len(codes)), "code": codes, "label": codes}
    record, splits = of_csv(tmp_path, columns, label_type="class", categories=["code"])
    assert record["info"]["classes"] == record["info"]["categories"]["code"] == codes
    assert [sample["label"] for sample in splits["train"]] == list(range(len(codes)))
    assert "kept apart as codes" in messages_in(record)[0]


def test_spellings_of_one_number_are_joined_with_a_warning(tmp_path):
    clean, _ = of_csv(tmp_path, {"x": range(4), "label": ["0", "1", "1", "1"]})
    mixed, _ = of_csv(tmp_path, {"x": range(4), "label": ["0", "1", "1.0", "+1"]})
    assert mixed["info"]["classes"] == ["0", "1"]
    assert "'1' and '+1' and '1.0' are one number, and were joined" in messages_in(mixed)[0]
    floats, _ = of_csv(tmp_path, {"x": range(4), "label": ["0.0", "1.0", "1.0", "1.0"]})
    assert (floats["info"]["classes"], messages_in(floats)) == (["0.0", "1.0"], [])
    assert clean["fingerprint"] == mixed["fingerprint"] == floats["fingerprint"]


def test_predict_writes_names_and_classes_as_the_source_has_them(tmp_path, capsys):
    frame = pd.DataFrame({"Row_ID": ["001", "002"] * 4, "v": ["1", "2"] * 4})
    frame.assign(label=["007", "010"] * 4).to_csv(source := tmp_path / "t.csv", index=False)
    dataset = WHOLE | {"source": source, "ignore": ["row id"], "categories": ["v"]}
    experiment = {"task": "mlp", "dataset": "d", "steps": 20, "optimizer": {"lr": 0.1}}
    train_here(study := sharded_study(tmp_path, {"d": dataset}, {"e": experiment}))
    frame.assign(v=["1.0", "2.0"] * 4).to_csv(tmp_path / "new.csv", index=False)
    rows = predictions(study, tmp_path / "new.csv")
    assert [(r["Row_ID"], r["prediction"]) for r in rows] == [("001", "007"), ("002", "010")] * 4
    assert "the run knows '1.0' as '1'" in capsys.readouterr().out

    # A run of an earlier release knows the category 01 as 1.
    stored = study.run("e").folder / "dataset.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"version": 1}))
    frame.assign(v=["01", "02"] * 4).to_csv(tmp_path / "new.csv", index=False)
    assert predictions(study, tmp_path / "new.csv") == rows


@pytest.mark.parametrize("settings", [{}, {"missing": "median"}])
def test_mlp_tells_unix_times_apart(tmp_path, settings):
    seconds = np.arange(40) + 1_700_000_000
    frame = pd.DataFrame({"seconds": seconds, "label": (seconds >= seconds[20]) * 1})
    frame.to_csv(source := tmp_path / "t.csv", index=False)
    record, splits = shard(tmp_path, source=source, **WHOLE | settings)
    assert [s["features_float64"][0] for s in splits["train"]] == seconds.tolist()
    assert splits["train"][0]["features"].dtype == np.float64
    assert "'seconds' (1 of 40)" in messages_in(record)[0]
    experiment = {"task": "mlp", "dataset": "d", "steps": 30, "optimizer": {"lr": 0.05}}
    datasets = {"d": WHOLE | settings | {"source": source}}
    train_here(study := sharded_study(tmp_path, datasets, {"e": experiment}))
    assert [int(row["prediction"]) for row in predictions(study, source)] == frame.label.tolist()


def test_numbers_that_float32_tells_apart_are_stored_as_before(tmp_path):
    columns = {"people": [1_402_112_001, 83_000_001, 5], "x": [0.1, 0.1 + 1e-12, 7], "label": 0}
    record, splits = of_csv(tmp_path, columns)
    assert splits["train"][0].keys() == {"features", "label", "__key__"}
    record, _ = of_csv(tmp_path, {"ns": [2**60, 2**60 + 1], "label": [0, 1]})
    assert "even float64 rounds, to steps of 256" in messages_in(record)[0]


@pytest.mark.parametrize("decimal", ".,")
def test_a_column_parses_as_its_cells_do(decimal):
    dice = random.Random(0)
    for _ in range(1500):
        letters = dice.choice(["0123456789" * 2 + decimal + "-+eE", "0129.,-eE _na"])
        cells = ["".join(dice.choices(letters, k=dice.randint(0, 4))) for _ in range(2)]
        cells += dice.sample(["-999", "1E9", "1e99", "-0", "true", "NA", "inf"], dice.randint(0, 1))
        each = [numbers.feature(cell, decimal) for cell in cells]
        found = numbers.parse_column(cells, decimal)
        assert found.tobytes() == np.array(each, float).tobytes(), cells


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_numpy_parses_whole_lines_only_as_their_cells_would_be(delimiter):
    dice, parsed = random.Random(0), 0
    odd = [*"-+eE. _dxj#'\\\0\v\x1c\x85\xa0\u3000\u0661", "nan", "inf", "e39", "e-400"]
    for _ in range(3000):
        parts = dice.choices(["0", "7", "25", "-", ".", *dice.sample(odd, 2)], k=dice.randint(1, 3))
        cell, name = "".join(parts), "".join(dice.choices(["a", "é", "007", *odd], k=2))
        if found := numbers.parse_lines(f"{cell}{delimiter}{name}\n", delimiter, 2, {0}):
            parsed += 1
            assert found[0].tobytes() == np.array(numbers.feature(tidy(cell), "."), float).tobytes()
            assert found[1] == [name]
    assert parsed > 500


def test_each_cause_of_bad_rows_is_named_once(tmp_path):
    columns = {"a": ["x", "y'", 1, *[5] * 30], "b": [1, 1, "z", *[7] * 30], "label": 0}
    with pytest.raises(DataError) as raised:
        of_csv(tmp_path, columns)
    first, second = str(raised.value).splitlines()[1:-1]
    assert "column 'a'" in first and "2 like this" in first and "column 'b'" in second


def test_in_parquet_only_a_null_is_missing(tmp_path):
    columns = {"area": ["NA", None, "", "1", "1.0"], "label": [0.0, 1.0, 0.0, 1.0, 1.0]}
    settings = {"categories": ["area"], "missing": "mean"}
    record, _ = of_parquet(tmp_path, columns, **settings)
    assert record["info"]["categories"]["area"] == ["1", "1.0", "", '""', "NA"]
    assert record["info"]["classes"] == ["0", "1"]
    record, _ = of_parquet(tmp_path, columns, missing_values=["NA"], **settings)
    assert "NA" not in record["info"]["categories"]["area"]


def test_a_list_of_numbers_is_that_many_features(tmp_path):
    columns = {"Vec": [[1, 2.5], [3, 4], [5], None], "x": [6, 7, 8, 9], "label": [0, 1, 0, 1]}
    record, splits = of_parquet(tmp_path, columns, on_bad_file="skip", missing="mean")
    assert record["info"]["columns"] == ["vec[0]", "vec[1]", "x"]
    features = [sample["features"].tolist() for sample in splits["train"]]
    assert features == [[1, 2.5, 6], [3, 4, 7], [2, 3.25, 9]]
    assert record["rejected"][0]["reason"] == "has 1 numbers in 'Vec', where others have 2"
    assert of_parquet(tmp_path, columns, ignore=["vec"])[0]["info"]["columns"] == ["x"]


def test_partition_folders_are_columns(tmp_path):
    frame = pd.DataFrame(
        {"x": range(4), "region": ["a/b", "007", "a/b", None], "label": [0, 1] * 2}
    )
    frame.to_parquet(source := tmp_path / "rows", partition_cols=["region"])
    record, _ = shard(tmp_path, source=source, **WHOLE)
    assert "partition columns region, which are not used" in messages_in(record)[0]
    record, splits = shard(tmp_path, source=source, categories=["region"], missing="mean", **WHOLE)
    names = record["info"]["categories"]["region"]
    found = {s["features"][0]: names[s["features"][1:].argmax()] for s in in_source_order(splits)}
    assert found == dict(enumerate(frame.region.fillna("")))


def test_a_value_that_python_cannot_hold_fails_only_where_it_is_used(tmp_path):
    columns = {
        "x": [1, 2],
        "day": pa.array([0, 3_000_000], pa.date32()),
        "span": pa.array([0, 2**62], pa.duration("s")),
        "label": [0, 1],
    }
    assert of_parquet(tmp_path, columns, ignore=["day", "span"])[0]["found"] == 2
    days = [row["day"] for row in records_of(tmp_path / "t.parquet")]
    assert days == [date(1970, 1, 1), "10183-09-21"]
    with pytest.raises(DataError, match="column 'span' cannot be read"):
        of_parquet(tmp_path, columns, ignore=["day"])
