"""Pictures of every depth and format, and their labels in a file."""

import struct
import zipfile
import zlib

import numpy as np
import pytest
from helpers import in_source_order, messages_in, shard, write_idx
from PIL import Image, ImageFile

from everyrank.utils.errors import DataError

RAMP = np.arange(256).reshape(16, 16)


def save(folder, name, pixels=None, **options):
    path = folder / "s" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels is None:
        pixels = np.full((8, 8, 3), zlib.crc32(name.encode()) % 256, np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def read(folder, **settings):
    record, splits = shard(folder, kind="images", source=folder / "s", **settings)
    return record, in_source_order(splits)


def png(width, height, bits, colour_type, rows):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("suffix", "values"),
    [
        ("tif", (RAMP / 255).astype(np.float32)),
        ("tif", (RAMP * 1e4 - 5e5).astype(np.float32)),
        ("png", RAMP.astype(np.uint16)),
        ("png", (RAMP * 16).astype(np.uint16)),
        ("png", (RAMP * 4 + 32000).astype(np.uint16)),
        ("png", (RAMP * 257).astype(np.uint16)),
        ("tif", (RAMP * 10 - 1024).astype(np.int32)),
    ],
)
def test_deep_pictures_are_scaled_by_their_common_range(tmp_path, suffix, values):
    save(tmp_path, f"dark/a.{suffix}", values[:8])
    save(tmp_path, f"light/a.{suffix}", values[8:])
    record, samples = read(tmp_path, split={"train": 1})
    np.testing.assert_array_equal(np.vstack([s["image"][..., 0] for s in samples]), RAMP)
    assert record["pixel_range"] == [values.min(), values.max()]


@pytest.mark.parametrize(("colour_type", "channels"), [(2, 3), (6, 4), (4, 2)])
def test_twelve_bits_in_a_png_of_several_channels(tmp_path, colour_type, channels):
    values = np.dstack([RAMP * 16, RAMP.T * 16, RAMP * 16, RAMP * 0 + 65535])
    values = values[..., [0, 3] if channels == 2 else range(channels)].astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in values)
    save(tmp_path, "a/a.png").write_bytes(png(16, 16, 16, colour_type, rows))
    image = read(tmp_path, channels=3)[1][0]["image"]
    np.testing.assert_array_equal(image, np.dstack([RAMP, RAMP if channels == 2 else RAMP.T, RAMP]))


def test_signed_bytes_keep_their_order(tmp_path):
    signed = (RAMP - 128).astype(np.int8).view(np.uint8)
    save(tmp_path, "a/a.tif", signed, tiffinfo={339: 2})
    np.testing.assert_array_equal(read(tmp_path)[1][0]["image"][..., 0], RAMP)


def test_nan_is_refused_outliers_are_pointed_out_and_a_range_can_be_given(tmp_path):
    save(tmp_path, "a/a.tif", (RAMP / 255).astype(np.float32))
    save(tmp_path, "b/b.tif", np.where(RAMP % 2, -9999, np.nan).astype(np.float32))
    with pytest.raises(DataError, match=r"b/b\.tif: has pixels that are NaN"):
        read(tmp_path)
    save(tmp_path, "b/b.tif", np.where(RAMP % 2, -9999, 0).astype(np.float32))
    assert "nearly flat" in messages_in(read(tmp_path)[0])[0]
    np.testing.assert_array_equal(read(tmp_path, pixel_range=[0, 1])[1][0]["image"][..., 0], RAMP)


def test_a_stack_is_refused_and_an_animation_gives_its_first_frame(tmp_path):
    pages = [Image.new("RGB", (8, 8), (shade, 0, 0)) for shade in range(4)]
    for name in ("a/a.tif", "b/b.gif"):
        save(tmp_path, name, save_all=True, append_images=pages)
    record, _ = read(tmp_path, on_bad_file="skip")
    assert record["rejected"][0]["reason"].startswith("is a stack of 5 pages")
    assert "only the first frame is read of b/b.gif." in messages_in(record)


def test_all_that_pillow_reads_is_read_and_the_rest_is_counted(tmp_path):
    for name in ("a/1.tga", "a/2.pcx", "b/3.jpe", "b/4.pnm", "b/5.sgi", "c/6.qoi", "c/7.eps"):
        save(tmp_path, name)
    save(tmp_path, "c/no-extension", format="JPEG")
    for name in ("1.dcm", "2.dcm"):
        (tmp_path / "s/c" / name).write_text("?")
    record, _ = read(tmp_path)
    assert record["found"] == 7
    assert "passed over: 2 .dcm (c/1.dcm and 1 more), 1 .eps (c/7.eps)" in messages_in(record)[0]


def test_a_huge_picture_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    save(tmp_path, "a/a.png").write_bytes(png(13_000, 13_000, 8, 6, b""))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(DataError, match=r"more than 64 million pixels.*limits\.megapixels"):
        read(tmp_path)


def classes_by_file(record, samples):
    return {s["source"]: record["info"]["classes"][s["label"]] for s in samples}


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("id,label\n0.jpg,cat\n1.jpg,dog\n", {}),
        ("id,breed\n0,cat\n1,dog\n", {}),
        ("\ufeffPets\r\n\r\nlabel;File\r\ncat;train\\0.JPG\r\ndog;./train/1.jpg\r\n;\r\n", {}),
        (",id,label,age\n0,1,dog,3\n1,0,cat,4\n", {}),
        ("0.jpg\tcat\n1.jpg\tdog\n", {}),
        ("0.jpg,4,cat\n1.jpg,5,dog\n", {"label_column": 3}),
        (
            "path,a,b\n/kaggle/input/train/0.jpg,x,cat\n/kaggle/input/train/1.jpg,y,dog",
            {"label_column": "B"},
        ),
    ],
)
def test_labels_in_a_file_as_people_save_it(tmp_path, content, settings):
    for name in ("train/0.jpg", "train/1.jpg", "test/0.jpg"):
        save(tmp_path, name)
    (tmp_path / "s/labels.csv").write_bytes(content.encode())
    record, samples = read(tmp_path, labels="labels.csv", **settings)
    assert classes_by_file(record, samples) == {"train/0.jpg": "cat", "train/1.jpg": "dog"}
    assert "passed over: 1 .jpg (test/0.jpg)" in messages_in(record)[0]


def test_every_picture_and_every_row_is_accounted_for(tmp_path):
    for number in range(6):
        save(tmp_path, f"images/{number}.png")
    rows = "0,cat,train\n1,dog,val\n2,NA,\n3,cat,\n3,dog,\n4,cat,later\n9,cat,\n"
    (tmp_path / "s/l.csv").write_text("id,label,split\n" + rows)
    assert "labels: labels.csv" in messages_in(read(tmp_path)[0])[0]
    record, _ = read(tmp_path, labels="l.csv", on_bad_file="skip")
    assert record["splits"] == {"train": 1, "validation": 1}
    causes = [
        "no label",
        "different labels",
        "not listed",
        "not listed",
        "'later'",
        "no such image",
    ]
    for entry, cause in zip(record["rejected"], causes, strict=True):
        assert cause in entry["reason"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("label.csv", "", "did you mean 'label.csv'"),
        ("labels.csv", "id,label\nx,cat\n", "none of its columns names an image"),
        ("labels.csv", "id,a,b\n0,cat,1\n", "label_column:"),
        ("labels.csv", 'id,label\n0,"cat\n1,dog\n', "line 2: a quote opens"),
        ("labels.csv", "id,label\n0,cat\n1,dog\n", "could be a/1.png, b/1.png"),
    ],
)
def test_a_labels_file_that_cannot_be_used_says_why(tmp_path, name, content, message):
    for picture in ("a/0.png", "a/1.png", "b/1.png"):
        save(tmp_path, picture)
    (tmp_path / "s" / name).write_text(content)
    with pytest.raises(DataError, match=message):
        read(tmp_path, labels="labels.csv")


def test_tiny_imagenets_layout(tmp_path):
    expected = {
        "train/n1/images/a.png": "n1",
        "train/n2/images/b.png": "n2",
        "val/images/c.png": "n2",
    }
    for name in [*expected, "test/images/d.png"]:
        save(tmp_path, name)
    (tmp_path / "s/val/notes.txt").write_text("c.png\tn2\t0\t7\n")
    with pytest.raises(DataError, match="'images', which is no class of the training split"):
        read(tmp_path)
    record, samples = read(tmp_path, labels="notes.txt", label_column=2)
    assert classes_by_file(record, samples) == expected
    assert record["splits"] == {"train": 2, "validation": 1}
    assert "2 images are not in the labels file" in messages_in(record)[0]


def test_idx_files_are_one_data_set_with_splits_in_whole_words(tmp_path):
    write_idx(tmp_path / "s", "latest-train", 9)
    write_idx(tmp_path / "s", "latest-dev", 3, seed=1)
    assert read(tmp_path)[0]["splits"] == {"train": 9, "validation": 3}
    write_idx(tmp_path / "s", "letters-train", 9)
    with pytest.raises(DataError, match=r"2 different data sets.*latest-dev.*letters-train"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
def test_names_in_a_zip_without_the_utf8_flag(tmp_path, encoding):
    stored, path = "猫".encode(encoding), tmp_path / "p.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(save(tmp_path, "a.png"), "#" * len(stored) + "/a.png")
    path.write_bytes(path.read_bytes().replace(b"#" * len(stored) + b"/", stored + b"/"))
    settings = {} if encoding == "utf-8" else {"encoding": encoding}
    assert shard(tmp_path, kind="images", source=path, **settings)[0]["info"]["classes"] == ["猫"]
