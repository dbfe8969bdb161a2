"""A text that several jobs read gives the files that one job would have written."""

import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import files_in, flip_byte, write_study

from everyrank import load_study
from everyrank.data.shards import codec
from everyrank.data.sources.parts import Part, parts_folder, parts_of
from everyrank.study.jobs import read_part, shard_dataset
from everyrank.study.state import StudyState
from everyrank.utils.errors import DataError

CHAT = [{"role": "user", "content": "Hi", "mood": 1}, {"role": "assistant", "content": "Hello"}]


def write_source(folder, layout, seed):
    draw = random.Random(seed)
    folder.mkdir()
    for number, count in enumerate(draw.sample([0, 1, 2, 9, 40], 4)):
        texts = [f"café {draw.randrange(30)} " * draw.randrange(1, 90) for _ in range(count)]
        rows = [{"text": text, "site": f"site {draw.randrange(9)}"} for text in texts]
        path = folder / f"{number}.{layout}"
        if layout == "parquet":
            pq.write_table(pa.Table.from_pylist(rows or [{"text": "a", "site": None}]), path)
            continue
        odd = ["", "{", json.dumps({"text": "a"}), json.dumps({"messages": CHAT, "site": "chat"})]
        odd += [json.dumps({"text": "b", "site": "more", f"field{number}": 1})]
        lines = [draw.choice([json.dumps(row, ensure_ascii=False)] * 9 + odd) for row in rows]
        content = {
            "jsonl": "\n".join(lines),
            "json": json.dumps(rows),
            "csv": "text,site\n" + "".join(f'"{text}\nmore",s{len(text) % 9}\n' for text in texts),
            "txt": "\n\n".join(texts),
        }
        path.write_text(content[layout], encoding=draw.choice(["utf-8", "utf-16"]))
    return folder


def study_of(folder, source, **keys):
    dataset = {"kind": "text", "source": source, "on_bad_file": "skip", "shard_samples": 7}
    return load_study(write_study(folder, {"d": dataset | keys}))


def read_parts(study, parts):
    for part in parts:
        read_part(StudyState(study), "d", part, cores=1)


@pytest.mark.parametrize(
    ("layout", "seed", "jobs"),
    [
        *(("jsonl", seed, jobs) for seed, jobs in enumerate([2, 3, 5, 11])),
        *((layout, 1, 3) for layout in ("json", "csv", "parquet", "txt")),
    ],
)
def test_joined_parts_are_the_files_of_one_job(tmp_path, monkeypatch, layout, seed, jobs):
    keys = {"sample_per": "paragraph"} if layout == "txt" else {"split": {"group_by": "site"}}
    source = write_source(tmp_path / "source", layout, seed)
    alone, shared = (study_of(tmp_path / name, source, **keys) for name in "ab")
    shard_dataset(alone, "d")
    read_parts(shared, reversed(parts_of(jobs)))
    monkeypatch.delattr(codec, "encode")  # The job that joins them reads no sample.
    shard_dataset(shared, "d")
    assert files_in(shared.layout.data("d")) == files_in(alone.layout.data("d"))
    assert not parts_folder(shared.layout.data("d")).exists()


def test_a_job_parses_only_its_own_lines_and_the_first_of_each_file(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    for name in "abc":
        (source / f"{name}.jsonl").write_text(
            "".join(f'{{"text": "{name}{n}"}}\n' for n in range(10))
        )
    study, parsed, decode = study_of(tmp_path, source), [], json.JSONDecoder.decode
    monkeypatch.setattr(json.JSONDecoder, "decode", lambda d, t: parsed.append(t) or decode(d, t))
    monkeypatch.setattr("everyrank.data.sources.records.json_file._FIRST_RECORDS", 1)
    read_parts(study, [Part(2, 2)])
    lines = [json.loads(text)["text"] for text in list(parsed) if str(text).startswith('{"text"')]
    assert lines == [
        "a0",
        "b0",
        "c0",
        *(f"b{n}" for n in range(5, 10)),
        *(f"c{n}" for n in range(10)),
    ]


@pytest.mark.parametrize("fault", ["a part is missing", "the source has changed"])
def test_parts_are_joined_only_if_they_are_the_whole_of_todays_source(tmp_path, fault):
    source = write_source(tmp_path / "source", "jsonl", 0)
    alone, shared = (study_of(tmp_path / name, source) for name in "ab")
    read_parts(shared, parts_of(3)[: 2 if fault == "a part is missing" else 3])
    if fault == "the source has changed":
        (source / "0.jsonl").write_text('{"text": "new"}')
    for study in (alone, shared):
        shard_dataset(study, "d")
    assert files_in(shared.layout.data("d")) == files_in(alone.layout.data("d"))


def test_a_damaged_part_is_refused_by_name_and_can_be_read_again(tmp_path):
    study = study_of(tmp_path, write_source(tmp_path / "source", "jsonl", 0))
    read_parts(study, parts_of(2))
    (rows,) = parts_folder(StudyState(study).data("d")).glob("*/2-of-2/rows.npy")
    flip_byte(rows, -10)
    with pytest.raises(DataError, match=r"2-of-2: has changed since its job wrote it\. Delete it"):
        shard_dataset(study, "d")
    shutil.rmtree(rows.parent)
    read_parts(study, [Part(2, 2)])
    shard_dataset(study, "d")


def test_bad_records_and_counts_are_judged_over_all_parts(tmp_path):
    (source := tmp_path / "web.jsonl").write_text("{\n" + '{"text": "a"}\n' * 8 + "{\n")
    for keys, message in [
        ({"on_bad_file": "fail"}, r"(?s)2 could not be read.*line 1:.*also web.jsonl, line 10"),
        ({"expect_samples": 4}, "has 8 samples, and expect_samples is 4"),
    ]:
        study = study_of(tmp_path, source, **keys)
        read_parts(study, parts_of(2))
        with pytest.raises(DataError, match=message):
            shard_dataset(study, "d")


def test_what_cannot_be_a_part_is_refused(tmp_path):
    for text in ("0-of-2", "3-of-2", "2"):
        with pytest.raises(DataError, match="names no part"):
            Part.parse(text)
    with pytest.raises(DataError, match="only files of text are read in parts"):
        read_parts(study_of(tmp_path, "python-docs"), parts_of(2))


def test_new_keys_give_the_bytes_of_encoding_with_them():
    draw = random.Random(0)
    values = [b"", "é" * 256, bytes(513), 7, [b"a", [b"b"]], {"a": None}, bytes(70_000)]
    samples = [
        {f"f{n}" * n: draw.choice(values) for n in range(draw.randrange(1, 6))} for _ in range(60)
    ]
    encoded = [codec.encode(draw.randrange(10**10), sample) for sample in samples]
    for first in (0, 980, 10**10 - 60):
        expected = [codec.encode(key, sample) for key, sample in enumerate(samples, first)]
        assert codec.with_keys(encoded, first) == expected
