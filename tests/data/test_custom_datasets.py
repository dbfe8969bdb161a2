"""A user's own Dataset or kind, and sharding on several cores."""

import json
import os
import random
import shutil
import sys

import numpy as np
import pytest
import torch
import zstandard
from helpers import (
    ROOT,
    in_source_order,
    messages_in,
    run,
    shard,
    snakemake,
    write_songs,
    write_study,
)
from PIL import Image

from everyrank import ShardDataset, collate, load_study
from everyrank.data.shards import codec
from everyrank.data.shards.writer import compress_each, compressor, write_split
from everyrank.data.sources import workers
from everyrank.data.sources.base import reader_of
from everyrank.study.digests import Digests
from everyrank.study.jobs import shard_dataset
from everyrank.utils.errors import BadFile, DataError, StudyError

HEAD = """import os, numpy as np, torch
from PIL import Image
class Data:
    def __init__(self, source, count=10):
        self.source, self.count = source, count
    def __len__(self):
        return self.count
    def __getitem__(self, i):
"""


def own(folder, item, more="", **settings):
    (folder / "s").mkdir(exist_ok=True)
    (folder / "s/a.txt").write_text("0123456789" * 4)
    (folder / "mine.py").write_text(f"{HEAD}        return {item}\n{more}")
    return {"kind": f"{folder}/mine.py:Data", "source": folder / "s"} | settings


def test_every_type_of_value_survives_exactly(tmp_path):
    item = """{"f": 0.7, "nan": float("nan"), "big": 2**70, "b": b"\\0\\xff", "on": True, "i": i,
        "half": torch.tensor([0.1]).bfloat16(), "f32": np.float32(0.1), "none": None,
        "ragged": [np.arange(i), np.ones((2, i))], "row": np.arange(i + 1).astype(">i2"),
        "a.b c": Image.new("RGB", (3, 2), "red"), "ids": [1, 2], "words": np.array(["é", "b"]),
        "target": {"boxes": torch.ones(i, 4).mT, 3: "x"}, "path": self.source}"""
    samples = in_source_order(shard(tmp_path, **own(tmp_path, item))[1])
    sample = samples[3]
    plain = [sample[name] for name in ("f", "big", "b", "on", "none", "words", "path")]
    assert plain == [0.7, 2**70, b"\0\xff", True, None, ["é", "b"], str(tmp_path / "s")]
    assert np.isnan(sample["nan"]) and sample["on"] is True
    assert sample["half"][0] == torch.tensor(0.1).bfloat16().item()
    assert (sample["f32"].dtype, sample["f32"]) == (np.float32, np.float32(0.1))
    assert [part.shape for part in sample["ragged"]] == [(3,), (2, 3)]
    assert (sample["target"]["boxes"].shape, sample["target"][3]) == ((4, 3), "x")
    assert sample["a.b c"][1, 2].tolist() == [255, 0, 0]
    batch = collate(samples[:2])
    assert batch["f"].tolist() == [0.7, 0.7]
    assert batch["ids"].tolist() == [[1, 2], [1, 2]]
    assert [row.tolist() for row in batch["row"]] == [[0], [0, 1]]
    assert (batch["b"], batch["big"]) == ([b"\0\xff"] * 2, [2**70] * 2)


@pytest.mark.parametrize("seed", range(20))
def test_nested_values_come_back_from_the_codec(seed):
    dice = random.Random(seed)

    def value(depth):
        leaves = [
            dice.random(),
            dice.randint(-9, 9),
            dice.randbytes(dice.randrange(600)),
            "é",
            None,
        ]
        if not depth:
            return dice.choice(leaves)
        entries = [value(dice.randrange(depth)) for _ in range(dice.randrange(4))]
        return dice.choice([entries, dict(enumerate(entries)), {"k": entries}])

    fields = {f"f.{number}": value(3) for number in range(5)}
    assert codec.decode(codec.encode(7, fields)) == fields | {"__key__": "0000000007"}


@pytest.mark.parametrize("fields", [{}, {"a/b": 1}, {"x" * 90: 1}, {"a": {1}}, {"a": [object()]}])
def test_what_cannot_be_stored_is_refused(fields):
    with pytest.raises(BadFile):
        codec.encode(0, fields)


def test_tuples_classes_and_own_splits(tmp_path):
    more = '    classes = ["a", "b"]\n'
    more += '    def split_of(self, i):\n        return {0: "test", 1: "val"}.get(i)\n'
    dataset = own(tmp_path, "(np.full((8, 8), i), i % 2)", more, options={"count": 6})
    record, splits = shard(tmp_path, **dataset)
    assert list(splits["test"][0]) == ["0", "1", "__key__"]
    assert record["class_counts"] == {
        "train": {"a": 2, "b": 2},
        "validation": {"a": 0, "b": 1},
        "test": {"a": 1, "b": 0},
    }
    named, splits = shard(tmp_path, **dataset, fields=["image", "label"])
    assert (splits["validation"][0]["label"], named["class_counts"]) == (1, record["class_counts"])
    reader = reader_of(load_study(tmp_path / "study.yaml").dataset("d"))
    panel = reader.preview(splits["test"], named["info"])
    assert [picture.caption for picture in panel.pictures] == ["image"]


def test_equal_items_share_a_split_and_a_field_called_source_is_data(tmp_path):
    dataset = own(tmp_path, '{"source": f"text {i % 10}", "label": 0}', options={"count": 20})
    record, splits = shard(tmp_path, **dataset)
    train, test = ({s["source"] for s in splits[name]} for name in ("train", "test"))
    assert (len(train), len(test), messages_in(record)) == (8, 2, [])


def test_an_item_that_raises_is_a_bad_file(tmp_path):
    dataset = own(tmp_path, '{"x": i + 1 / (i % 3)}')
    cause = r"item 0: raised ZeroDivisionError.*mine.py, line 9\) \(4 like this"
    with pytest.raises(DataError, match=cause):
        shard(tmp_path, **dataset)
    record, splits = shard(tmp_path, **dataset, on_bad_file="skip")
    assert (record["found"], len(in_source_order(splits))) == (10, 6)


@pytest.mark.parametrize(
    ("item", "more", "settings", "message"),
    [
        ("i", "", {"options": {"side": 1}}, "could not be built: TypeError.*'side'"),
        ("i", "del Data.__len__", {}, "not a map-style Dataset"),
        ("i", "Data.split_of = lambda *_: 'extra'", {}, r"split_of\(0\) returned 'extra'"),
        ("i", "Data.split_of = lambda *_: 1 / 0", {}, r"split_of\(0\) raised ZeroDivision"),
        ("i", "Data.info = {'mean': np.ones(2)}", {}, "info cannot be stored"),
        ("(i, i)", "", {"fields": ["a"]}, "has 2 entries"),
        ("None", "", {}, "is None"),
        ("{'a': {i}}", "", {}, "field 'a' is a set"),
    ],
)
def test_a_dataset_that_cannot_be_used_says_why(tmp_path, item, more, settings, message):
    with pytest.raises(DataError, match=message):
        shard(tmp_path, **own(tmp_path, item, more, **settings))


def test_planning_imports_no_dataset_and_notices_its_changes(tmp_path):
    path = write_study(tmp_path, {"d": own(tmp_path, "i")})
    script = (
        "import sys, everyrank; from everyrank.study.digests import Digests\n"
        "Digests(everyrank.load_study(sys.argv[1])).dataset('d')\n"
        "print({'torch', 'pandas', 'pyarrow', 'everyrank_own_mine'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", script, path).stdout.strip() == "set()"
    digests = [Digests(load_study(path)).dataset("d")]
    own(tmp_path, "i + 1")
    digests.append(Digests(load_study(path)).dataset("d"))
    (tmp_path / "s/b.txt").write_text("new")
    assert len({*digests, Digests(load_study(path)).dataset("d")}) == 3
    with pytest.raises(StudyError, match="did you mean 'Data'"):
        shard(tmp_path, **own(tmp_path, "i", kind=f"{tmp_path}/mine.py:data"))


def test_a_kind_with_its_own_settings_and_reader(tmp_path):
    (tmp_path / "kind.py").write_text(
        "from everyrank import DatasetKind\n"
        "class Digits(DatasetKind):\n    implementation = 'read.py:Read'\n    times: int = 1\n"
    )
    (tmp_path / "read.py").write_text(
        "from everyrank import Item, Reader, Source\n"
        "class Read(Reader):\n    def open_files(self, files):\n"
        "        text = self.texts.read(files['a.txt'])[:3]\n"
        "        return Source(Item({'x': int(c) * self.dataset.times / 2}) for c in text)\n"
    )
    dataset = own(tmp_path, "i", kind=f"{tmp_path}/kind.py:Digits", times=3)
    assert [s["x"] for s in in_source_order(shard(tmp_path, **dataset)[1])] == [0, 1.5, 3]


def test_any_number_of_cores_writes_the_same_bytes(tmp_path):
    for number in range(20):
        (tmp_path / f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), number).save(tmp_path / f"pictures/{number % 2}/{number}.png")
        (tmp_path / f"pictures/{number}.txt").write_bytes(f"Un été {number}".encode())
    (tmp_path / "pictures/0/bad.png").write_text("?")
    (tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{n},{n % 2}\n" for n in range(1200)))
    datasets = {
        "own": own(
            tmp_path, '{"noise": torch.rand(3), "n": np.random.rand()}', options={"count": 30}
        ),
        "pictures": {"kind": "images", "source": tmp_path / "pictures", "on_bad_file": "skip"},
        "text": {"kind": "text", "source": tmp_path / "pictures"},
        "songs": {"kind": "midi", "source": write_songs(tmp_path / "songs", 10)},
        "table": {"kind": "table", "source": tmp_path / "t.csv"},
    }
    study, written = load_study(write_study(tmp_path, datasets)), []
    for cores in (1, 3):
        for name in datasets:
            shard_dataset(study, name, cores)
        files = filter(os.path.isfile, (tmp_path / "results/data").rglob("*"))
        written.append({path: path.read_bytes() for path in files})
    assert written[0] == written[1]
    assert len({s["n"] for s in ShardDataset(study.layout.data("own") / "train")}) == 24


def test_work_goes_to_other_processes_whose_death_is_reported():
    assert os.getpid() not in set(workers.in_order(lambda _: os.getpid(), range(8), 2, cores=2))
    with pytest.raises(DataError, match="killed or crashed"):
        list(workers.in_order(lambda _: os._exit(1), range(8), 2, cores=2))


def test_threads_compress_to_the_bytes_of_one_call_each():
    contents = [random.Random(size).randbytes(size) * 3 for size in (1, 500, 70_000, 900_000)]
    assert compress_each(contents, 3) == [compressor().compress(data) for data in contents]


@pytest.mark.parametrize("place", range(2))
def test_a_cut_frame_gets_no_manifest(tmp_path, place):
    frames = compress_each([codec.encode(key, {"text": "a"}) for key in range(2)], 1)
    frames[place] = frames[place][:-4]
    with pytest.raises(zstandard.ZstdError):
        write_split(tmp_path / "train", np.arange(2), np.ones(2), frames, 10, 1e6)
    assert not (tmp_path / "train/manifest.json").exists()


@pytest.mark.long
def test_the_segmentation_example_as_its_docstring_says(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run(sys.executable, "examples/segmentation.py", "data/pairs", cwd=tmp_path)
    snakemake(tmp_path / shutil.copy(ROOT / "config/own_data.yaml", tmp_path))
    result = json.loads(
        (tmp_path / "results/own_data/runs/segment/default/result.json").read_text()
    )
    assert result["metrics"]["test_iou"] > 0.9
