"""Image sources, bad files and archives."""

import gzip
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    SHARED,
    checks_of,
    in_source_order,
    needs_shared,
    on_ranks,
    result_of,
    shard,
    sharded_study,
    tar_of,
    write_idx,
)
from PIL import Image

from everyrank.utils.errors import DataError

FASHION = Path("/usr/share/datasets/fashion-mnist")


def picture(path, colour, mode="RGB", size=(8, 8), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)


@pytest.fixture
def pets(tmp_path):
    for number in range(10):
        picture(tmp_path / "pets" / ("cat", "dog")[number % 2] / f"{number}.png", (number, 0, 0))
    return tmp_path / "pets"


def test_idx_keeps_its_own_split_plain_or_gzipped_or_both(tmp_path):
    source = tmp_path / "raw"
    write_idx(source, "train", 50)
    images, _ = write_idx(source, "t10k", 7, seed=1)
    for path in list(source.iterdir()):
        path.with_name(path.name + ".gz").write_bytes(gzip.compress(path.read_bytes()))
        if "t10k" in path.name:
            path.unlink()
    record, splits = shard(tmp_path, kind="images", source=source, split={"train": 0.5})
    assert record["splits"] == {"train": 50, "test": 7}
    np.testing.assert_array_equal([s["image"][..., 0] for s in splits["test"]], images)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("images-idx3", lambda data: data[:-1], "cut short"),
        ("images-idx3", lambda data: data + b"\0", "wrong length"),
        ("images-idx3", lambda data: gzip.compress(data)[:-9], "cannot be read"),
        ("images-idx3", lambda data: data[:4] + b"\xff" * 12, "limits"),
        ("labels-idx1", lambda data: data[:7] + b"\x02ab", "150 images.*2 labels"),
        ("labels-idx1", lambda data: b"<html>", "does not start as an IDX"),
    ],
)
def test_damaged_idx_files_are_named(tmp_path, name, change, cause):
    write_idx(tmp_path / "raw")
    path = tmp_path / f"raw/train-{name}-ubyte"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(DataError, match=f"train-images-idx3-ubyte: .*{cause}"):
        shard(tmp_path, kind="images", source=tmp_path / "raw")


def test_cifar_in_its_archive(tmp_path):
    planes = np.random.RandomState(0).randint(0, 256, (5, 3, 32, 32)).astype(np.uint8)
    records = [bytes([number % 2]) + image.tobytes() for number, image in enumerate(planes)]
    members = {
        "cifar/data_batch_1.bin": b"".join(records[:4]),
        "cifar/test_batch.bin": records[4],
        "cifar/batches.meta.txt": b"airplane\nautomobile\n\n",
    }
    (tmp_path / "cifar.tar.gz").write_bytes(gzip.compress(tar_of(members)))
    record, splits = shard(tmp_path, kind="images", source=tmp_path / "cifar.tar.gz")
    assert record["splits"] == {"train": 4, "test": 1}
    assert record["info"]["classes"] == ["airplane", "automobile"]
    np.testing.assert_array_equal(splits["test"][0]["image"], planes[4].transpose(1, 2, 0))


def test_pictures_in_mixed_sizes_and_modes(tmp_path):
    folder = tmp_path / "my pictures.v2/猫 1.0"
    picture(folder / "a.PNG", (10, 20, 30), size=(30, 9))
    picture(folder / "b.JPG", (0, 0, 0, 0), "CMYK", size=(5, 40), format="JPEG")
    picture(folder / "c.png", (0, 0, 0, 0), "RGBA")
    picture(folder / "d.png", 0x8000, "I;16")
    picture(folder / "deeper/e.png", 1, "1")
    picture(folder / "f.gif", (200, 0, 0), "P")
    picture(folder.parent / "dog/g.png", 7, "L")
    for clutter in (".DS_Store", "._a.PNG", "README.txt", "__MACOSX/x.png"):
        (folder / clutter).parent.mkdir(exist_ok=True)
        (folder / clutter).write_text("not a picture")
    record, splits = shard(tmp_path, kind="images", source=folder.parent)
    samples = {Path(s["source"]).stem: s for s in in_source_order(splits)}
    assert record["info"]["classes"] == ["dog", "猫 1.0"]
    assert {s["image"].shape for s in samples.values()} == {(8, 8, 3)}
    assert {name: s["image"][4, 4].tolist() for name, s in samples.items()} == {
        "a": [10, 20, 30],
        "b": [255] * 3,
        "c": [255] * 3,
        "d": [128] * 3,
        "e": [255] * 3,
        "f": [200, 0, 0],
        "g": [7] * 3,
    }
    assert [s["label"] for s in samples.values()] == [0] + [1] * 6


def test_a_photo_is_turned_upright(tmp_path):
    (tmp_path / "s/a").mkdir(parents=True)
    image, exif = Image.fromarray(np.arange(32, dtype=np.uint8).reshape(4, 8)), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "s/a/turned.png", exif=exif)
    (sample,) = shard(tmp_path, kind="images", source=tmp_path / "s")[1]["train"]
    np.testing.assert_array_equal(sample["image"][..., 0], np.rot90(image, -1))


def laid_out(folder, *places, **settings):
    """Put five pictures in each place, and return the dataset's record."""
    for shade, place in enumerate(places):
        for number in range(5):
            picture(folder / "s" / place / f"{number}.png", (shade, number, 0))
    return shard(folder, kind="images", source=folder / "s", **settings)[0]


@pytest.mark.parametrize(
    "layout", ["{0}/{1}", "{1}/{0}", "{0}ing_set/{1}", "seg_{0}/seg_{0}/{1}", "all/{0}2017/x/{1}"]
)
@pytest.mark.parametrize("classes", [["cat", "dog"], ["bus", "train"], ["invalid", "valid"]])
def test_split_folders_are_respected(tmp_path, layout, classes):
    places = [layout.format(split, name) for split in ("Train", "test") for name in classes]
    record = laid_out(tmp_path, *places)
    assert record["splits"] == {"train": 10, "test": 10}
    assert record["info"]["classes"] == classes


@pytest.mark.parametrize("classes", [["bus", "train"], ["test_tubes", "toy_train"]])
def test_a_class_may_sound_like_a_split(tmp_path, classes):
    record = laid_out(tmp_path, *classes)
    assert (record["info"]["classes"], record["splits"]) == (classes, {"train": 8, "test": 2})


def test_a_bare_split_name_counts_beside_longer_ones(tmp_path):
    record = laid_out(tmp_path, "training_set/cat", "test_set/cat", "val/cat")
    assert record["splits"] == {"train": 5, "validation": 5, "test": 5}


def test_a_folder_beside_the_splits_is_not_taken_for_a_class(tmp_path):
    with pytest.raises(DataError, match=r"pred/0\.png: is in 'pred', which stands beside a split"):
        laid_out(tmp_path, "train/cat", "train/dog", "val/cat", "pred")


def test_classes_that_look_like_splits_are_pointed_out(tmp_path, capfd):
    laid_out(tmp_path, "fit/cat", "fit/dog", "held/cat", "held/dog")
    output = "".join(capfd.readouterr())
    assert "2 classes: fit, held" in output
    assert "each class has the folders cat, dog" in output


def test_bad_files_are_all_listed_or_all_accounted_for(tmp_path, pets):
    before = shard(tmp_path, kind="images", source=pets)
    noise = np.random.RandomState(0).randint(0, 256, (64, 64, 3)).astype(np.uint8)
    Image.fromarray(noise).save(pets / "cat/cut.png")
    (pets / "cat/cut.png").write_bytes((pets / "cat/cut.png").read_bytes()[:5000])
    (pets / "cat/empty.jpg").touch()
    (pets / "dog/text.png").write_text("hello")
    (pets / "dog/gone.png").symlink_to("nowhere")
    picture(pets / "loose.png", (1, 2, 3))
    bad = {"cat/cut.png", "cat/empty.jpg", "dog/text.png", "dog/gone.png", "loose.png"}
    with pytest.raises(DataError, match="on_bad_file: skip") as raised:
        shard(tmp_path, kind="images", source=pets)
    assert all(name in str(raised.value) for name in bad)
    assert before[0]["fingerprint"] in (tmp_path / "results/data/d/dataset.json").read_text()
    record, splits = shard(tmp_path, kind="images", source=pets, on_bad_file="skip")
    assert {entry["file"] for entry in record["rejected"]} == bad
    assert (record["found"], len(in_source_order(splits))) == (15, 10)


@pytest.mark.parametrize("seed", range(4))
def test_identical_files_stay_and_share_a_split(tmp_path, pets, seed):
    shutil.copytree(pets / "cat", pets / "dog/copies")
    _, splits = shard(tmp_path, kind="images", source=pets, split={"train": 0.5, "seed": seed})
    train, test = ({int(s["image"][0, 0, 0]) for s in splits[name]} for name in ("train", "test"))
    assert len(in_source_order(splits)) == 15
    assert train.isdisjoint(test)


def test_wrong_counts_and_empty_sources_fail(tmp_path, pets):
    with pytest.raises(DataError, match="has 10 samples, and expect_samples is 11"):
        shard(tmp_path, kind="images", source=pets, expect_samples=11)
    with pytest.raises(DataError, match="holds no usable midi"):
        shard(tmp_path, kind="midi", source=pets)


def test_a_folder_of_someone_elses_files_is_not_replaced(tmp_path, pets):
    picture(tmp_path / "results/data/d/mine.png", (0, 0, 0))
    with pytest.raises(DataError, match="did not write"):
        shard(tmp_path, kind="images", source=pets)
    assert (tmp_path / "results/data/d/mine.png").exists()


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_gives_the_samples_of_its_folder_and_a_cut_one_fails(tmp_path, pets, packing):
    archive = Path(shutil.make_archive(tmp_path / "packed", packing, pets))
    expected = shard(tmp_path, kind="images", source=pets)[0]["fingerprint"]
    assert shard(tmp_path, kind="images", source=archive)[0]["fingerprint"] == expected
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(DataError, match=archive.name):
        shard(tmp_path, kind="images", source=archive, on_bad_file="skip")


@pytest.mark.parametrize("packing", ["zip", "tar"])
@pytest.mark.parametrize("cause", ["up", "absolute", "member_mb", "expansion"])
def test_an_archive_stays_in_its_folder_and_its_limits(tmp_path, packing, cause):
    members = {
        "up": {"../../../../escaped.png": b"x"},
        "absolute": {str(tmp_path / "escaped.png"): b"x"},
        "member_mb": {"a.png": bytes(2 << 20)},
        "expansion": {f"{n}.png": bytes(1 << 19) for n in range(8)},
    }[cause]
    path = tmp_path / ("a.zip" if packing == "zip" else "a.tar.gz")
    if packing == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        path.write_bytes(gzip.compress(tar_of(members)))
    with pytest.raises(DataError, match="outside" if len(cause) < 9 else cause):
        shard(tmp_path, kind="images", source=path, limits={"member_mb": 1, "expansion": 10})
    assert not list(tmp_path.rglob("escaped.png"))


@needs_shared
def test_the_real_mnist_test_files_alone_are_split_by_ratio(tmp_path):
    record, splits = shard(tmp_path, kind="images", source=SHARED / "mnist")
    assert record["splits"] == {"train": 8000, "test": 2000}
    assert [s["label"] for s in in_source_order(splits)[:5]] == [7, 2, 1, 0, 4]


@pytest.mark.long
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_at_full_size(tmp_path):
    experiments = {"cnn": {"task": "cnn", "dataset": "d"}}
    study = sharded_study(tmp_path, {"d": {"kind": "images", "source": FASHION}}, experiments)
    assert "70,000 samples" in on_ranks(2, study, "d", "cnn")
    result = result_of(study, "cnn")
    assert "300,000 of 300,000" in checks_of(result)["exactly_once"]["detail"]
    assert result["metrics"]["test_samples"] == 10_000
    assert result["metrics"]["test_accuracy"] >= 0.89
