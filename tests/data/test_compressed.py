"""Compressed text, prompts and tables, and reading them without holding a file."""

import bz2
import gzip
import json
import lzma
import random
import re
import tracemalloc
from pathlib import Path

import pytest
from helpers import in_source_order, messages_in, shard, zstd

from everyrank.data.sources.base import Item, reader_of
from everyrank.data.sources.records.json_file import JsonFile
from everyrank.data.sources.text import plain
from everyrank.data.sources.text.settings import Text
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.text import TextOpener

PACK = {".gz": gzip.compress, ".zst": zstd, ".xz": lzma.compress, ".bz2": bz2.compress}
each_format = pytest.mark.parametrize("suffix", PACK)
RECORDS = [{"text": f"été {n}", "question": f"{n} + 1?", "answer": n + 1} for n in range(20)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in RECORDS).encode()
ROWS = ("x,text,label\n" + "".join(f"{n},é{n},{n % 2}\n" for n in range(20))).encode()


def write(folder, files):
    """A compressed file gets two frames that part inside a line, as pigz and pbzip2 write."""
    folder.mkdir(parents=True)
    for name, data in files.items():
        pack = PACK.get((folder / name).suffix, bytes)
        (folder / name).write_bytes(pack(data[:13]) + pack(data[13:]))
    return folder


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [
        ("jsonl", LINES, {"kind": "text"}),
        ("json", json.dumps(RECORDS, indent=1).encode("utf-16"), {"kind": "prompts"}),
        ("csv", ROWS, {"kind": "table", "ignore": ["text"]}),
        ("csv", ROWS, {"kind": "text"}),
        ("txt", LINES, {"kind": "text"}),
        ("txt", LINES, {"kind": "text", "sample_per": "line"}),
    ],
    ids=["text", "prompts", "table", "text in csv", "documents", "lines"],
)
def test_compressed_files_give_the_shards_of_plain_ones(tmp_path, name, data, settings):
    stems = ["train-1", "train-2", "validation", "test"]
    records = []
    for folder, suffixes in (("plain", [""] * 4), ("packed", PACK)):
        files = {f"{stem}.{name}{end}": data for stem, end in zip(stems, suffixes, strict=True)}
        source = write(tmp_path / folder / "s", files)
        equal_files = {"keep_duplicates_together": False}
        records.append(shard(source.parent, source=source, split=equal_files, **settings)[0])
    assert list(records[1]["splits"]) == ["train", "validation", "test"]
    assert records[1]["fingerprint"] == records[0]["fingerprint"]
    assert messages_in(records[1]) == messages_in(records[0])


@pytest.mark.parametrize("kind", ["text", "prompts"])
def test_one_compressed_file_names_its_bad_line(tmp_path, kind):
    source = write(tmp_path / "s", {"a.JSONL.gz": LINES + b"{oops\n"}) / "a.JSONL.gz"
    record, _ = shard(tmp_path, kind=kind, source=source, on_bad_file="skip")
    assert record["found"] == 21
    assert record["rejected"][0]["file"] == "a.JSONL.gz, line 21"


@each_format
def test_every_cut_is_noticed_and_no_changed_bit_changes_the_text(tmp_path, suffix):
    path, first = tmp_path / f"a.txt{suffix}", PACK[suffix](b"one\n")
    data = first + PACK[suffix](b"two\n")
    for end in set(range(len(data))) - {len(first)}:
        path.write_bytes(data[:end])
        with pytest.raises(BadFile, match=f"{path} is (cut short|damaged)"):
            TextOpener().read(path)
    outcomes = set()
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            outcomes.add(TextOpener().read(path))
        except BadFile as error:
            outcomes.add(re.search("is damaged|is cut short|$", str(error))[0])
    assert {"is damaged"} <= outcomes <= {"is damaged", "is cut short", "one\ntwo\n"}


@each_format
def test_padding_is_no_damage_but_other_bytes_are(tmp_path, suffix):
    path = tmp_path / f"a.txt{suffix}"
    path.write_bytes((PACK[suffix](b"one\n") + bytes(8)) * 2)
    assert TextOpener().read(path) == "one\none\n"
    for data in (b"plain text, misnamed", bytes(99), PACK[suffix](b"one\n") + b"and some more"):
        path.write_bytes(data)
        with pytest.raises(BadFile, match=r"is damaged|is cut short"):
            TextOpener().read(path)


@pytest.mark.parametrize(("kind", "name"), [("text", "a.jsonl.gz"), ("table", "a.csv.gz")])
def test_a_cut_file_of_many_records_is_never_skipped(tmp_path, kind, name):
    (tmp_path / name).write_bytes(gzip.compress(LINES if kind == "text" else ROWS)[:-20])
    with pytest.raises(DataError, match=f"{name} is cut short inside its gzip data"):
        shard(tmp_path, kind=kind, source=tmp_path / name, on_bad_file="skip")


def test_a_file_that_unpacks_beyond_the_limits_is_refused(tmp_path):
    source = write(tmp_path / "s", {"a.txt.zst": b"a" * 100_000})
    with pytest.raises(DataError, match=r"raise the dataset's limits\.expansion"):
        shard(tmp_path, kind="text", source=source, limits={"member_mb": 0.01, "expansion": 10})
    with pytest.raises(DataError, match="sample_per: paragraph"):
        shard(tmp_path, kind="text", source=source, limits={"member_mb": 0.09})


def test_beside_plain_files_compressed_ones_are_read_and_copies_once(tmp_path):
    source = write(tmp_path / "s", dict.fromkeys(["a.jsonl", "a.jsonl.gz", "b.jsonl.xz"], LINES))
    record, _ = shard(tmp_path, kind="text", source=source)
    assert record["found"] == 40
    assert messages_in(record)[-1] == "files that were passed over: 1 .gz (a.jsonl.gz)."


def test_a_bad_end_rejects_all_lines_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("everyrank.utils.compression.PIECE", 4)
    source = write(tmp_path / "s", {"a.txt": b"one\ntwo\n", "b.txt": b"three\nfour\n\0"})
    record, splits = shard(
        tmp_path, kind="text", source=source, sample_per="line", on_bad_file="skip"
    )
    assert [sample["text"] for sample in in_source_order(splits)] == ["one", "two"]
    assert [entry["file"] for entry in record["rejected"]] == ["b.txt"]


@pytest.mark.parametrize(("unit", "separator"), [("line", "\n"), ("paragraph", r"\n\s*\n")])
def test_parts_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, unit, separator):
    choose, path = random.Random(0), tmp_path / "a.txt"
    for _ in range(300):
        monkeypatch.setattr("everyrank.utils.compression.PIECE", choose.randint(1, 6))
        text = "a".join("".join(choose.choices("\n\n\n \u2003b\ufeff\x1a", k=9)) for _ in range(3))
        path.write_text(text)
        text = text.strip("\ufeff\x1a")
        bare = "\n".join(line.strip("\ufeff\x1a") for line in text.split("\n"))
        parts = [part for part in re.split(separator, f"\n\n{bare}\n\n") if part.strip()]
        assert list(plain.parts(TextOpener(), unit, 99, path)) == parts
        assert plain.whole(path, TextOpener(), 99) == text


@pytest.mark.parametrize("block", [1, 2, 3, 7, 50])
def test_an_array_is_read_as_json_reads_it_wherever_blocks_end(monkeypatch, block):
    def entries(text):
        pieces = [text[start : start + block] for start in range(0, len(text), block)]
        monkeypatch.setattr(TextOpener, "blocks", lambda *_: iter(pieces))
        return [
            record["v"]
            for _, record in JsonFile(
                reader_of(Text(kind="text", source="a")), "a.json", Path("a.json"), False
            ).records()
        ]

    values = [-1.25e-30, 'a "long" one, ] \U0001f600' * 3, {"a": [None, True]}, [], float("-inf")]
    for indent in (None, 20):
        assert entries(json.dumps([{"v": value} for value in values], indent=indent)) == values
    assert entries(" [ \n ] ") == []
    for text in ("[", "[1", "[1,", "[1,]", "[1 2]", '["a]', "[1]\n[2]", "[,1]", "[]]"):
        with pytest.raises(DataError, match=r"Expecting|Unterminated|more follows"):
            entries(text.replace("1", '{"v": 1}'))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.txt"])
def test_a_large_file_is_never_in_memory(tmp_path, name):
    lines = [json.dumps({"text": "word " * 10_000}).encode()] * 600
    data = b"[%b]" % b",".join(lines) if name == "a.json" else b"\n".join(lines)
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    reader = reader_of(Text(kind="text", source=name, sample_per="line"))
    tracemalloc.start()
    items = reader.open_files({name: tmp_path / name}).items
    count = sum(isinstance(item, Item) for item in items)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 600
    assert peak < len(data) / 2
