"""Images and chats in Parquet, laid out as Hugging Face's `datasets` writes them."""

import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from helpers import in_source_order, messages_in, records_of, shard
from PIL import Image
from pyarrow import parquet

from everyrank.data.sources.images.settings import Images
from everyrank.data.sources.new_data import read_new_data
from everyrank.utils.errors import DataError

NAMES = ["zebra", "ant", "moth"]


def pixels(seed):
    return np.random.RandomState(seed).randint(0, 256, (6, 8, 3)).astype(np.uint8)


def png(values):
    Image.fromarray(values).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def cells(seeds):
    return [{"bytes": png(pixels(seed)), "path": None} for seed in seeds]


def write(path, classes=None, **columns):
    features = {name: {"names": c, "_type": "ClassLabel"} for name, c in (classes or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns, metadata=metadata), path)
    return path


def test_a_repository_keeps_its_pixels_splits_and_numbering(tmp_path):
    data = tmp_path / "s/data"
    for split, names, seeds in (("train", NAMES, range(6)), ("test", NAMES[::-1], range(6, 9))):
        labels = [names.index(NAMES[seed % 3]) for seed in seeds]
        path = data / f"{split}-00000-of-00001.parquet"
        write(path, {"kind": names}, img=cells(seeds), kind=labels, id=list(seeds))
    (tmp_path / "s/banner.png").write_bytes(png(pixels(99)))
    record, splits = shard(tmp_path, kind="images", source=tmp_path / "s")
    assert record["info"]["classes"] == NAMES[::-1]  # As the first file has them.
    for seed, sample in enumerate(splits["train"] + splits["test"]):
        assert (sample["image"] == pixels(seed)).all()
        assert record["info"]["classes"][sample["label"]] == NAMES[seed % 3]
    assert record["splits"] == {"train": 6, "test": 3}
    assert messages_in(record) == ["files that were passed over: 1 .png (banner.png)."]


def test_class_folders_come_before_parquet_unless_its_column_is_named(tmp_path):
    write(tmp_path / "s/a.parquet", image=cells(range(5)), label=list("ababa"))
    for seed, name in enumerate(NAMES):
        (tmp_path / "s" / name).mkdir()
        (tmp_path / "s" / name / "0.png").write_bytes(png(pixels(seed)))
    assert shard(tmp_path, kind="images", source=tmp_path / "s")[0]["found"] == 3
    record, _ = shard(tmp_path, kind="images", source=tmp_path / "s", image_column="image")
    assert (record["found"], record["info"]["classes"]) == (5, ["a", "b"])


def test_bare_bytes_of_16_bits_are_scaled_and_split_by_a_column(tmp_path):
    images = [png(np.full((4, 4), 1000 * n, np.uint16)) for n in range(12)]
    path = write(tmp_path / "a.parquet", scan=images, target=[10, 9] * 6, who=list("abcd" * 3))
    record, splits = shard(tmp_path, kind="images", source=path, split={"group_by": "who"})
    assert (record["info"]["classes"], record["pixel_range"]) == (["9", "10"], [0, 10_000])
    assert in_source_order(splits)[-1]["image"].min() == 255
    assert [s["__group__"] for s in splits["test"]] == [splits["test"][0]["__group__"]] * 3


def test_each_bad_row_is_named(tmp_path):
    cut = {"bytes": png(pixels(0))[:-60], "path": None}
    images = [*cells(range(5)), None, {"path": "/a.png"}, {"bytes": b"no image"}, cut]
    labels = [0, 1, -1, None, 3, 0, 0, 0, 0]
    path = write(tmp_path / "a.parquet", {"label": NAMES}, image=images, label=labels)
    record, _ = shard(tmp_path, kind="images", source=path, on_bad_file="skip")
    reasons = ["no class", "no class", "the class 3", "no image", "only the path", "not an image"]
    for row, (entry, why) in enumerate(
        zip(record["rejected"], [*reasons, "trunc"], strict=True), 3
    ):
        assert entry["file"] == f"a.parquet, row {row}"
        assert why in entry["reason"]


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (["a", "b", "label"], {}, "image_column: one of a, b"),
        (["a", "fine", "coarse"], {}, "label_column: one of fine, coarse"),
        (["a", "fine"], {"label_column": "fin"}, "did you mean 'fine'"),
        (["a"], {}, "has no column of classes"),
        (["fine"], {}, r"none of its columns \(fine\) holds image files"),
    ],
)
def test_a_column_is_never_guessed(tmp_path, columns, settings, message):
    values = {name: cells([0]) if len(name) == 1 else [0] for name in columns}
    path = write(tmp_path / "a.parquet", {"fine": NAMES, "coarse": NAMES}, **values)
    with pytest.raises(DataError, match=f"a.parquet: .*{message}"):
        shard(tmp_path, kind="images", source=path, **settings)


def test_rows_without_classes_can_be_predicted_for(tmp_path):
    path = write(tmp_path / "a.parquet", image=cells(range(6)), label=[0, 1] * 3)
    record, _ = shard(tmp_path, kind="images", source=path)
    new = write(tmp_path / "new/b.parquet", image=[png(pixels(7)[:4, :4])] * 2)
    data = read_new_data(Images(kind="images", source=str(new)), record, new.parent, False, None)
    assert data.origins == [{"row": 1}, {"row": 2}]
    assert data.samples[1]["image"].shape == (6, 8, 3)


def test_one_large_group_of_rows_is_never_in_memory(tmp_path):
    blobs = [np.random.RandomState(n).bytes(1 << 19) for n in range(160)]
    table, path = pa.table({"image": blobs}), tmp_path / "a.parquet"
    parquet.write_table(table, path, write_batch_size=4, use_dictionary=False)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    held = [pa.total_allocated_bytes() - before for _ in records_of(path)]
    peak = tracemalloc.get_traced_memory()[1] + max(held)
    tracemalloc.stop()
    assert len(held) == 160
    assert peak < path.stat().st_size / 2


@pytest.mark.slow
def test_files_that_the_datasets_library_writes(tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), y=datasets.ClassLabel(names=NAMES))
    columns = {"image": [Image.fromarray(pixels(n)) for n in range(9)], "y": NAMES * 3}
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.parquet")
    record, splits = shard(tmp_path, kind="images", source=tmp_path / "a.parquet")
    assert record["info"]["classes"] == NAMES
    for n, sample in enumerate(in_source_order(splits)):
        assert (sample["image"] == pixels(n)).all()
        assert sample["label"] == n % 3

    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    answers = [{"content": "Hi"}, {"content": None, "tool_calls": [call]}]
    chats = [
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", **answer}]}
        for answer in answers
    ]
    (tmp_path / "b.json").write_text(json.dumps(chats))
    expected = shard(tmp_path, kind="text", source=tmp_path / "b.json")[0]["fingerprint"]
    for features in (None, datasets.Features(messages=datasets.List(datasets.Json()))):
        datasets.Dataset.from_list(chats, features).to_parquet(tmp_path / "b.parquet")
        record, _ = shard(tmp_path, kind="text", source=tmp_path / "b.parquet")
        assert record["fingerprint"] == expected
