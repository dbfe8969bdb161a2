"""Tars that the webdataset library wrote, whole and damaged."""

import bz2
import gzip
import io
import lzma
import pickle

import numpy as np
import pytest
import webdataset
from helpers import flip_byte, in_source_order, messages_in, shard, tar_of, write_study, zstd

from everyrank import collate, load_study
from everyrank.data.audit.existing import audit_existing
from everyrank.utils.errors import DataError, ShardError

PACKINGS = {
    ".tar": bytes,
    ".tar.gz": gzip.compress,
    ".tar.bz2": bz2.compress,
    ".tar.xz": lzma.compress,
    ".tar.zst": zstd,
}


def write(path, numbers, suffix=".tar"):
    buffer = io.BytesIO()
    with webdataset.TarWriter(buffer, mtime=0) as writer:
        for number in numbers:
            pixels = np.random.RandomState(number).randint(0, 256, (9, 8, 3)).astype(np.uint8)
            fields = {"png": pixels, "cls": number % 3, "txt": f"é {number}", "pyd": {"a": 1}}
            fields |= {"depth.npy": pixels[0] / 7, "json": {"score": 0.7, "tags": ["a"]}}
            writer.write({"__key__": f"v1.0/{number}", "npz": {"a": pixels[0]}} | fields)
    path.parent.mkdir(exist_ok=True)
    path = path.with_name(path.name + suffix)
    path.write_bytes(PACKINGS[suffix](buffer.getvalue()))
    return path


@pytest.mark.parametrize("suffix", PACKINGS)
def test_samples_are_what_the_library_decodes(tmp_path, suffix):
    library = webdataset.WebDataset(str(write(tmp_path / "plain", range(5))), shardshuffle=False)
    source = write(tmp_path / "s/a", range(5), suffix)
    ours = in_source_order(shard(tmp_path, kind="webdataset", source=source)[1])
    for our, their in zip(ours, library.decode("rgb8"), strict=True):
        assert our["source"] == f"a{suffix}:{their['__key__']}"
        for field in ("png", "cls", "txt", "depth.npy", "json"):
            np.testing.assert_array_equal(our[field], their[field])
        np.testing.assert_array_equal(our["npz"]["a"], their["npz"]["a"])
        assert pickle.loads(our["pyd"]) == their["pyd"]
    assert collate(ours)["png"].shape == (5, 9, 8, 3)


def test_own_splits_gaps_and_bytes_that_are_kept(tmp_path):
    for name, numbers in {"train-000": [0, 1], "train-002": [2], "val-000": [3, 0]}.items():
        write(tmp_path / "s" / name, numbers)
    dataset = {"kind": "webdataset", "source": tmp_path / "s", "keep_bytes": ["png"]}
    with pytest.raises(DataError, match="gaps, at train-001"):
        shard(tmp_path, **dataset)
    record, splits = shard(tmp_path, **dataset, expect_samples=5)
    assert record["splits"] == {"train": 2, "validation": 2}
    assert splits["train"][0]["png"].startswith(b"\x89PNG")
    assert "1 copies there were dropped" in messages_in(record)[0]


@pytest.mark.parametrize("suffix", PACKINGS)
@pytest.mark.parametrize("fault", ["cut", "flipped", "empty"])
def test_a_damaged_tar_is_never_skipped(tmp_path, suffix, fault):
    write(tmp_path / "s/0", range(3), suffix)
    path = write(tmp_path / "s/1", range(3, 9), suffix)
    if fault == "flipped":
        flip_byte(path, 140)
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512 * (fault == "cut")])
    with pytest.raises(ShardError, match=f"1{suffix}: "):
        shard(tmp_path, kind="webdataset", source=tmp_path / "s", on_bad_file="skip")


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        ({"a.txt": b"1", "b.txt": b"2", "a.cls": b"1"}, {}, "not adjacent"),
        ({"a.txt": b"1", "a.TXT": b"2"}, {}, "holds a.TXT twice"),
        ({"a.cls": b"cat"}, {}, "a: its field 'cls' cannot be decoded"),
        ({"a.jpg": b"cat"}, {}, "not an image"),
        ({"README": b"cat"}, {}, "has no extension"),
        ({"a.bin": bytes(2000)}, {"limits": {"member_mb": 0.001}}, "limits.member_mb"),
    ],
)
def test_bad_members_are_named(tmp_path, members, settings, message):
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    with pytest.raises(DataError, match=message):
        shard(tmp_path, kind="webdataset", source=tmp_path / "a.tar", **settings)


def test_a_field_that_only_some_samples_have_is_pointed_out(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of({"a.txt": b"1", "b.txt": b"2", "b.cls": b"1"}))
    record, splits = shard(tmp_path, kind="webdataset", source=tmp_path / "a.tar")
    assert "only some of the 2 samples have the fields 'cls' (1)." in messages_in(record)
    assert collate(in_source_order(splits))["cls"] == [None, 1]


class Alone:
    rank, size, is_rank_zero = 0, 1, True

    def all_gather_object(self, value):
        return [value]


def test_an_audit_in_place_notices_changed_missing_and_extra_tars(tmp_path):
    paths = [write(tmp_path / f"s/{n}", [n], suffix) for n, suffix in enumerate(PACKINGS)]
    given = {"kind": "webdataset", "source": tmp_path / "s", "repack": False}
    study = load_study(write_study(tmp_path, {"d": given | {"audit": {"workers": 0}}}))
    findings = audit_existing(study.dataset("d"), study.layout.data("d"), Alone())
    assert (findings.ranks[0]["samples"], findings.damaged) == (5, [])
    paths[0].write_bytes(paths[0].read_bytes().replace(b"0.7", b"0.8"))
    paths[1].unlink()
    write(tmp_path / "s/9", [9])
    damaged = audit_existing(study.dataset("d"), study.layout.data("d"), Alone()).damaged
    assert [fault.split(": ")[1] for fault in damaged] == [
        "has changed bytes",
        "is missing",
        "is extra",
    ]
    with pytest.raises(DataError, match="has changed since its audit"):
        shard(tmp_path, kind="webdataset", source=tmp_path / "s")
