"""CSV files as people save them."""

import pytest
from helpers import in_source_order, shard

from everyrank.errors import DataError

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
        "Mesures d'été\n\na;b;label\n1,5;-2.000;1\n0,25;3;0".encode("cp1252"),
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
    for name in ("iris_train.csv", "iris_test.csv"):
        (tmp_path / "s" / name).write_text(CLEAN)
    record, _ = shard(tmp_path, kind="table", source=tmp_path / "s")
    assert record["splits"] == {"train": 2, "test": 2}
