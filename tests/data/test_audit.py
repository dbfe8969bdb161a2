"""The audit on real ranks: every kind of damage fails by name, and odd but whole shards pass."""

import json
import pickle
import random
import shutil
import tarfile

import pytest
import zstandard
from helpers import (
    checks_of,
    flip_byte,
    in_source_order,
    mesh,
    messages_in,
    on_ranks,
    shard,
    sharded_study,
    tar_of,
    write_idx,
    write_study,
    zstd,
)

from everyrank import ShardDataset, load_study
from everyrank.data.shards.limits import Limits
from everyrank.data.shards.zstd import CompressedTar
from everyrank.utils.errors import DataError, ShardError

SPREAD = {"audit": {"workers": 2, "batch": 4}}


def members(count, first=0, name="{}.pkl"):
    return {name.format(n): pickle.dumps(mesh(n)) for n in range(first, first + count)}


def write_shards(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def long_window(data):
    settings = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return stream.compress(data) + stream.flush()


WHOLE = tar_of(members(6))
MEMBER = WHOLE.index(b"3.pkl")
DAMAGED = {
    "half": (zstd(WHOLE)[:1000], "cut short"),
    "last_four": (zstd(WHOLE)[:-4], "cut short"),
    "frame_boundary": (zstd(WHOLE[:3000]), "cut short"),
    "member_boundary": (zstd(WHOLE[:MEMBER]), "end-of-archive marker"),
    "empty": (b"", "is empty"),
    "flipped": (zstd(WHOLE)[:-2] + b"xx", "damaged bytes"),
    "header": (zstd(WHOLE.replace(b"3.pkl", b"4.pkl")), "bad tar header"),
    "blank_header": (zstd(WHOLE[:MEMBER] + bytes(512) + WHOLE[MEMBER + 512 :]), "bad tar header"),
    "not_zstd": (WHOLE, "not zstd"),
}
CLUTTER = {"README": b"hi", "__MACOSX/._1.pkl": b"x", "a/._2.pkl": b"x", "a/.DS_Store": b"x"}
ODD = {
    "shard_frames.tar.zst": b"".join(
        zstd(WHOLE[at : at + 700]) for at in range(0, len(WHOLE), 700)
    ),
    "shard_skippable.tar.zst": b"\x50\x2a\x4d\x18\x02\0\0\0ab" + zstd(WHOLE),
    "shard_long.tar.zst": long_window(WHOLE),
    "shard_joined.tar.zst": zstd(tar_of(members(2))) + zstd(tar_of(members(4))),
    "SHARD_GNU.TAR.ZST": zstd(tar_of(members(6, name="x" * 120 + "{}.PKL"), tarfile.GNU_FORMAT)),
    "my 形/shard_1.2.tar.zst": zstd(tar_of(members(6, name="./a b/猫.v1.{}.pkl") | CLUTTER)),
    "._shard_0.tar.zst": b"resource fork",
    "README.md": b"notes",
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    write_idx(folder / "images")
    own = {"kind": "images", "source": folder / "images", "shard_samples": 13} | SPREAD
    four = {f"shard_{n}.tar.zst": zstd(tar_of(members(5, 10 * n))) for n in range(4)}
    with_code = {"shard_0.tar.zst": zstd(tar_of(members(3) | {"bad.pkl": pickle.dumps(print)}))}
    existing = {
        "odd": (ODD, {"expect_samples": 36}),
        "broken": ({f"shard_{name}.tar.zst": data for name, (data, _) in DAMAGED.items()}, {}),
        "uneven": (
            {"shard_0.tar.zst": zstd(WHOLE), "shard_1.tar.zst": zstd(tar_of(members(20)))},
            {},
        ),
        "miscounted": (four, {"expect_samples": 21}),
        "held": (four, {}),
        "refused": (with_code, {}),
        "skipped": (with_code, {"on_bad_file": "skip"}),
    }
    datasets = dict.fromkeys(("clean", "damaged", "audit_drops", "audit_repeats"), own)
    datasets["one_shard"] = own | {"shard_samples": 1000, "split": {"train": 1}}
    for name, (files, settings) in existing.items():
        source = write_shards(folder / name, files)
        datasets[name] = {"kind": "meshes", "source": source} | SPREAD | settings
    study = sharded_study(folder, datasets)

    train = study.layout.data("damaged") / "train"
    paths = sorted(train.glob("shard_*"))
    data = [path.read_bytes() for path in paths]
    paths[0].write_bytes(data[0][:-4])
    paths[1].write_bytes(data[1][: ShardDataset(train).index["offset"][20]])
    paths[2].write_bytes(b"")
    flip_byte(paths[3], 500)
    flip_byte(paths[4], -3)
    paths[5].unlink()
    paths[6].write_bytes(data[7])
    paths[7].write_bytes(data[6])
    shutil.copy(paths[8], train / "shard_000099.tar.zst")
    on_ranks(3, study, *datasets)

    held = folder / "held"
    (held / "shard_0.tar.zst").rename(held / "shard_9.tar.zst")
    shutil.copy(held / "shard_2.tar.zst", held / "shard_1.tar.zst")
    datasets["held"]["source"] = held.rename(folder / "moved")
    study = load_study(write_study(folder, datasets))
    on_ranks(1, study, "held", "odd")
    return study


def record_of(study, name):
    return json.loads(study.layout.audit(name).read_text())


def error_of(study, name):
    path = study.layout.root / f"{name}.rank0.error"
    return path.read_text() if path.exists() else ""


def line_about(text, shard_name):
    (line,) = [line for line in text.splitlines() if f"{shard_name}:" in line]
    return line


@pytest.mark.parametrize("name", ["clean", "one_shard"])
def test_own_shards_are_shared_evenly_however_many_there_are(lab, name):
    record = record_of(lab, name)
    assert [row["samples"] for row in record["ranks"]] == [50, 50, 50]
    assert [row["batches"] for row in record["ranks"]] == [14, 14, 14]
    assert all(check["passed"] for check in record["checks"])


def test_every_damaged_shard_of_ours_is_listed_with_its_cause(lab):
    causes = ["cut short"] * 2 + ["empty"] + ["changed bytes"] * 2 + ["missing"] + ["swapped"] * 2
    error = error_of(lab, "damaged")
    for number, cause in [*enumerate(causes), (99, "extra")]:
        assert cause in line_about(error, f"shard_{number:06}.tar.zst")
    assert "shard_000008" not in error
    assert checks_of(record_of(lab, "damaged"))["shards_intact"]["value"] == 9


@pytest.mark.parametrize(("fault", "text"), [("drops", "6 missing"), ("repeats", "6 repeated")])
def test_a_loader_that_drops_or_repeats_fails_the_audit(lab, fault, text):
    assert text in error_of(lab, f"audit_{fault}")
    assert not checks_of(record_of(lab, f"audit_{fault}"))["exactly_once"]["passed"]


@pytest.mark.parametrize("name", DAMAGED)
def test_every_damaged_existing_shard_is_listed_with_its_cause(lab, name):
    assert DAMAGED[name][1] in line_about(error_of(lab, "broken"), f"shard_{name}.tar.zst")
    assert not (lab.layout.data("broken") / "manifest.json").exists()


def test_odd_but_whole_shards_pass_and_are_not_copied(lab):
    assert error_of(lab, "odd") == ""
    assert sum(row["samples"] for row in record_of(lab, "odd")["ranks"]) == 36
    assert [path.name for path in lab.layout.data("odd").iterdir()] == ["manifest.json"]


def test_imbalance_and_idle_ranks_are_shown(lab):
    record = record_of(lab, "uneven")
    assert [row["samples"] for row in record["ranks"]] == [20, 6, 0]
    assert "idle: rank 2" in messages_in(record)[0]
    assert "would hang" in messages_in(record)[0]


def test_expect_samples_is_checked(lab):
    assert "found 20 samples; expect_samples is 21" in error_of(lab, "miscounted")


def test_later_audits_are_held_against_the_first_even_after_a_move(lab):
    error = error_of(lab, "held")
    for number, cause in ((0, "missing"), (1, "swapped"), (9, "extra")):
        assert cause in line_about(error, f"shard_{number}.tar.zst")
    assert "manifest.json" in error


def test_a_refused_member_follows_on_bad_file(lab):
    assert "shard_0.tar.zst:bad.pkl: refers to builtins.print" in error_of(lab, "refused")
    assert error_of(lab, "skipped") == ""
    assert [r["file"] for r in record_of(lab, "skipped")["rejected"]] == ["shard_0.tar.zst:bad.pkl"]


def test_repack_converts_every_mesh(tmp_path):
    record, splits = shard(
        tmp_path, kind="meshes", source=write_shards(tmp_path / "s", ODD), repack=True
    )
    assert record["found"] == 36
    for sample in in_source_order(splits):
        original = mesh(int(sample["caption"].split()[1]))
        assert (sample["vertices"] == original["vertices"]).all()
        assert (sample["faces"] == original["faces"]).all()


def test_repack_is_held_against_the_audit(lab, tmp_path):
    shutil.copytree(lab.layout.data("odd"), tmp_path / "results/data/d")
    lost = write_shards(tmp_path / "s", ODD) / "shard_long.tar.zst"
    lost.unlink()
    with pytest.raises(DataError, match=r"shard_long\.tar\.zst: is missing"):
        shard(tmp_path, kind="meshes", source=lost.parent, repack=True)
    lost.write_bytes(ODD[lost.name])
    assert shard(tmp_path, kind="meshes", source=lost.parent, repack=True)[0]["found"] == 36


def test_repack_never_skips_a_damaged_shard(tmp_path):
    source = write_shards(tmp_path / "s", ODD | {"shard_cut.tar.zst": DAMAGED["half"][0]})
    with pytest.raises(ShardError, match=r"shard_cut\.tar\.zst: is cut short"):
        shard(tmp_path, kind="meshes", source=source, repack=True, on_bad_file="skip")


def test_damage_at_any_offset_is_noticed_or_changes_nothing(tmp_path):
    data, path, dice = ODD["shard_frames.tar.zst"], tmp_path / "shard", random.Random(0)
    path.write_bytes(data)
    expected, noticed = list(CompressedTar(path, Limits())), 0
    for trial, offset in enumerate(dice.sample(range(len(data)), 600)):
        path.write_bytes(data[:offset] if trial % 2 else data)
        if not trial % 2:
            flip_byte(path, offset)
        try:
            # zstd has unused bits, and a tar's padding after its end marker holds nothing.
            assert list(CompressedTar(path, Limits())) == expected
        except ShardError:
            noticed += 1
    assert noticed > 580


@pytest.mark.parametrize(
    ("content", "setting"),
    [
        ({"huge.pkl": bytes(2 << 20)}, "limits.member_mb"),
        ({f"{n}.pkl": bytes(1 << 19) for n in range(20)}, "limits.expansion"),
    ],
)
def test_limits_are_enforced(tmp_path, content, setting):
    (tmp_path / "shard").write_bytes(zstd(tar_of(content)))
    with pytest.raises(ShardError, match=setting):
        list(CompressedTar(tmp_path / "shard", Limits(member_mb=1)))
    assert len(list(CompressedTar(tmp_path / "shard", Limits()))) == len(content)
