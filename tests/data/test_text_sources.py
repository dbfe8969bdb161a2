"""Text files, JSON Lines and Parquet, and the splits that their names mark."""

import json
import random

import pyarrow as pa
import pytest
from helpers import in_source_order, messages_in, shard
from pyarrow import parquet

from everyrank.data.sources.named_splits import splits_of_files
from everyrank.utils.errors import DataError

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Héllo"}]


def write(folder, files):
    for name, content in files.items():
        path = folder / "s" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            parquet.write_table(pa.Table.from_pylist(content), path)
        elif isinstance(content, list):
            path.write_text("\n".join(map(json.dumps, content)))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "s"


def test_a_folder_of_text_files_as_people_save_them(tmp_path):
    text = "Un été\nà Paris\n"
    files = {
        "a.txt": text,
        "b/test.MD": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "c.txt": text.encode("utf-16"),
        "d.txt": text.replace("\n", "\r"),
        "e.txt": " \n",
        "f.txt": b"a\0\0b",
        "README.md": "About",
        "index.json": "{}",
    }
    source = write(tmp_path, files)
    record, splits = shard(tmp_path, kind="text", source=source, on_bad_file="skip")
    assert [sample["text"] for sample in splits["train"]] == [text] * 4
    assert [entry["file"] for entry in record["rejected"]] == ["e.txt", "f.txt"]
    assert "1 .md (README.md), 1 .json (index.json)" in messages_in(record)[0]


@pytest.mark.parametrize(
    ("unit", "parts"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"])]
)
def test_a_corpus_is_cut_up_and_keeps_its_splits(tmp_path, unit, parts):
    source = write(tmp_path, {"wiki.train.raw": "a\nb\n \n\nc\n", "wiki.valid.raw": "d"})
    _, splits = shard(tmp_path, kind="text", source=source, sample_per=unit, extensions=["raw"])
    assert {name: [s["text"] for s in splits[name]] for name in splits} == {
        "train": parts,
        "validation": ["d"],
    }


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"text": " é\n", "id": 1}, {}, {"text": " é\n"}),
        ({"body": "b", "text": "t"}, {"field": "body"}, {"text": "b"}),
        ({"messages": CHAT}, {}, {"messages": CHAT}),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Héllo"},
                ]
            },
            {},
            {"messages": CHAT},
        ),
    ],
)
def test_records_give_text_or_messages(tmp_path, file, row, settings, expected):
    source = write(tmp_path, {file: [row], "README.md": "About", "dataset_infos.json": "{}"})
    (sample,) = shard(tmp_path, kind="text", source=source, **settings)[1]["train"]
    assert sample == expected | {"__key__": "0000000000"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": 3}, "neither text nor messages"),
        ({"messages": ["a"]}, "without a role"),
        ({"messages": [{"role": " ", "content": "a"}]}, "without a role"),
        ({"messages": [{"role": "user"}]}, "content is not text"),
    ],
)
def test_a_cause_is_named_once_with_a_count(tmp_path, row, message):
    with pytest.raises(DataError, match=f"line 1: .*{message}.*900 like this") as raised:
        shard(tmp_path, kind="text", source=write(tmp_path, {"a.jsonl": [row] * 900}))
    assert len(str(raised.value).splitlines()) == 3


def test_a_repository_of_the_hub_works_as_it_lies(tmp_path):
    def rows(*numbers):
        return [
            {"q": f"{n}?", "choices": {"text": ["x", "y"]}, "hint": "", "answer": n}
            for n in numbers
        ]

    files = {
        "main/train-00000-of-00002-a09b74b3ef9c3b56.parquet": rows(1, 2),
        "main/train-00001-of-00002-77aa.parquet": rows(3),
        "main/test-00000-of-00001-0fe1.parquet": rows(4),
        "README.md": "About",
    }
    dataset = {"kind": "prompts", "source": write(tmp_path, files)}
    record, splits = shard(tmp_path, **dataset, question=["q", "hint", "choices.text"])
    assert record["splits"] == {"train": 3, "test": 1}
    assert (splits["test"][0]["question"], splits["test"][0]["answer"]) == ("4?\n\nx\ny", "4")
    write(tmp_path, {"socratic/train-00000-of-00001.parquet": rows(1)})
    with pytest.raises(DataError, match="the folders main, socratic each hold a training split"):
        shard(tmp_path, **dataset, question="q")
    dataset["expect_samples"] = 5
    record, splits = shard(tmp_path, **dataset, question="Solve {{q}} in \\boxed{}")
    assert in_source_order(splits)[0]["question"] == "Solve 4? in \\boxed{}"


def test_a_cut_file_of_many_records_is_never_skipped(tmp_path):
    source = write(tmp_path, {"a.parquet": [{"text": "a"}], "b.json": '[{"text": "a"}, {"te'})
    (source / "a.parquet").write_bytes((source / "a.parquet").read_bytes()[:-9])
    for name, message in (("a.parquet", "not a whole Parquet file"), ("b.json", "is not JSON")):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            shard(tmp_path, kind="text", source=source / name, on_bad_file="skip")


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "train", "dev": "validation", "test": "test"},
        {"train": "train", "eval": "test"},
        {"train": "train", "eval": "validation", "test": "test"},
        {"train": "train", "dev": "validation", "eval": "test"},
        {"latest-train": "train", "latest-test": "test", "contest": None, "devices": None},
        {"train": "train", "dev_matched": "validation", "test_hard": "test"},
        {"irisTrain": "train", "irisTest": "test"},
        {"test_scores_train": "train", "test_scores_test": "test"},
        {"data": "train", "test": "test"},
        {"train/part-0": "train", "dev/part-0": "validation"},
    ],
)
def test_splits_are_named_by_whole_words_in_any_order(expected):
    names = random.Random(0).sample(list(expected), len(expected))
    found = splits_of_files(f"{name}.jsonl" for name in names)
    assert {name.removesuffix(".jsonl"): split for name, split in found.items()} == expected


def test_samples_beside_the_own_splits_are_pointed_out(tmp_path):
    files = {f"{name}.jsonl": [{"text": name}] for name in ("train", "test", "extra")}
    record, _ = shard(tmp_path, kind="text", source=write(tmp_path, files))
    assert "1 samples are in none of the source's own splits" in messages_in(record)[0]


def test_files_without_an_extension_are_read_as_the_refusal_says(tmp_path):
    source = write(tmp_path, {"news.space/60151": "a", "mail/1.": "b", "README": "c", "d.log": "d"})
    with pytest.raises(DataError, match=r"no file is read as text.*extensions: \[log, ''\]"):
        shard(tmp_path, kind="text", source=source)
    _, splits = shard(tmp_path, kind="text", source=source, extensions=[""])
    assert sorted(sample["text"] for sample in in_source_order(splits)) == ["a", "b"]
