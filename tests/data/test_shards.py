"""The shard format, its readers and the order of samples."""

import io
import itertools
import pickle
import random
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
import webdataset
import zstandard
from helpers import flip_byte, in_source_order, shard, sharded_study, tar_of, write_idx
from torch.utils.data import DataLoader

from everyrank import ShardDataset, ShardStream, collate
from everyrank.core.order import permutation
from everyrank.core.rows import Packed, Windows
from everyrank.data.shards import codec, stream, tar
from everyrank.data.sources.shares import at_random
from everyrank.utils.errors import DataError, ShardError

UNLIMITED = (2**40, 2**40)


def image_split(folder, count=200, **settings):
    write_idx(folder / "source", count=count, classes=4)
    dataset = {"kind": "images", "source": folder / "source", "split": {"train": 1}} | settings
    return sharded_study(folder, {"d": dataset}).layout.data("d") / "train"


@pytest.fixture
def split(tmp_path):
    return image_split(tmp_path, shard_samples=70)


def keys(samples):
    return [int(sample["__key__"]) for sample in samples]


def test_samples_come_back_as_they_went_in(tmp_path):
    images, labels = write_idx(tmp_path / "source")
    record, stored = shard(tmp_path, kind="images", source=tmp_path / "source")
    samples = in_source_order(stored)
    assert record["splits"] == {"train": 120, "test": 30}
    np.testing.assert_array_equal([s["image"][..., 0] for s in samples], images)
    assert [s["label"] for s in samples] == labels.tolist()
    training = np.array([s["image"] for s in stored["train"]]) / 255
    assert record["info"]["mean"] == pytest.approx([training.mean()])
    assert record["info"]["std"] == pytest.approx([training.std()])


def test_an_array_of_objects_is_refused():
    with pytest.raises(DataError, match="Python objects"):
        codec.encode(0, {"pointers": np.array([None])})
    frame = codec.encode(0, {"pointers": np.zeros(1, "<i8")}).replace(b"'<i8'", b"'|O' ")
    with pytest.raises(ShardError, match="Python objects"):
        codec.decode(frame)


def test_writing_twice_gives_the_same_bytes(tmp_path):
    first, second = (image_split(tmp_path / name, shard_samples=70) for name in "ab")
    files = [{p.name: p.read_bytes() for p in folder.iterdir()} for folder in (first, second)]
    assert files[0] == files[1]
    assert len(files[0]) == 5


def test_the_fingerprint_follows_content_and_not_shard_size(tmp_path):
    cases = {"a": {}, "b": {"shard_samples": 7}, "c": {"count": 199}}
    a, b, c = (ShardDataset(image_split(tmp_path / n, **s)).manifest for n, s in cases.items())
    assert a.fingerprint == b.fingerprint != c.fingerprint


@pytest.mark.skipif(not shutil.which("zstd"), reason="tar needs the zstd program")
def test_tar_opens_a_shard(split):
    command = ["tar", "--zstd", "-tf", split / "shard_000000.tar.zst"]
    names = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert names[:2] == ["0000000000.image.npy", "0000000000.label.cls"]
    assert len(names) == 140


def test_webdataset_reads_the_same_samples(split, tmp_path):
    with (split / "shard_000000.tar.zst").open("rb") as file:
        plain = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True).read()
    (tmp_path / "plain.tar").write_bytes(plain)
    theirs = list(webdataset.WebDataset(str(tmp_path / "plain.tar"), shardshuffle=False).decode())
    assert len(theirs) == 70
    for their, our in zip(theirs, ShardDataset(split), strict=False):
        np.testing.assert_array_equal(their["image.npy"], our["image"])
        assert (their["__key__"], their["label.cls"]) == (our["__key__"], our["label"])


@pytest.mark.parametrize("seed", range(8))
def test_every_sample_comes_once_and_shares_are_even(tmp_path, monkeypatch, seed):
    dice = random.Random(seed)
    count, ranks, workers = dice.randint(1, 90), dice.randint(1, 6), dice.randint(1, 4)
    folder = image_split(tmp_path, count, shard_samples=dice.randint(1, 100))
    shares = []
    for rank, worker in itertools.product(range(ranks), range(workers)):
        monkeypatch.setattr(stream, "worker_place", lambda worker=worker: (worker, workers))
        shares.append(keys(ShardStream(folder, shuffle=seed % 2, rank=rank, world_size=ranks)))
    assert sorted(itertools.chain(*shares)) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_dataloader_with_persistent_workers_gets_a_new_order_each_epoch(split):
    samples = ShardStream(split, shuffle=True)
    loader = DataLoader(samples, 16, num_workers=2, collate_fn=collate, persistent_workers=True)
    orders = []
    for epoch in (0, 1, 0):
        samples.set_epoch(epoch)
        orders.append([int(key) for batch in loader for key in batch["__key__"]])
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(200))


def test_a_source_sorted_by_class_is_well_mixed(tmp_path):
    labels = np.array([s["label"] for s in ShardStream(image_split(tmp_path, 2048), shuffle=True)])
    counts = np.array([np.bincount(batch, minlength=4) for batch in labels.reshape(-1, 64)])
    assert counts.min() >= 5
    assert 0.22 < np.mean(labels[1:] == labels[:-1]) < 0.28


def test_a_rank_reads_only_its_share_and_a_late_start_seeks(split):
    total = int(ShardDataset(split).index["size"].sum())
    share = ShardStream(split, shuffle=True, rank=1, world_size=4)
    order = keys(share)
    assert share.dataset.bytes_read == pytest.approx(total / 4, rel=0.05)
    late = ShardStream(split, shuffle=True, rank=1, world_size=4)
    late.set_epoch(0, start=180)
    assert keys(late) == order[45:]
    assert late.dataset.bytes_read == pytest.approx(total / 40, rel=0.1)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_loader_with_workers_carries_on_where_it_stopped(split, shuffle):
    def batches(start, **given):
        samples = ShardStream(split, shuffle=shuffle, rank=1, world_size=3, **given)
        samples.set_epoch(0, start)
        return list(DataLoader(samples, 8, num_workers=2, collate_fn=keys))

    assert batches(3 * 8 * 3, batch_size=8) == batches(0, batch_size=8)[3:]
    with pytest.raises(ValueError, match="give ShardStream the batch_size"):
        batches(3 * 8 * 3)


def test_only_a_split_within_the_budget_is_cached(split):
    for cache_mb, readings in ((10, 1), (0.01, 2)):
        dataset = ShardDataset(split, cache_mb)
        assert keys(dataset) == keys(dataset)
        assert dataset.bytes_read == readings * dataset.index["size"].sum()


def test_a_reader_survives_pickling_and_more_shards_than_open_files(tmp_path):
    dataset = ShardDataset(image_split(tmp_path, shard_samples=1))
    assert keys(dataset) == keys(pickle.loads(pickle.dumps(dataset))) == list(range(200))


def test_ragged_meshes_collate_to_lists(tmp_path):
    folder = sharded_study(tmp_path, {"d": {"kind": "meshes", "source": "demo-meshes"}})
    batch = next(
        iter(DataLoader(ShardDataset(folder.layout.data("d") / "train"), 8, collate_fn=collate))
    )
    assert len({vertices.shape for vertices in batch["vertices"]}) > 1
    assert all(v.shape[0] == 8 and v.dtype == torch.float32 for v in batch["vertices"])
    assert batch["caption"][0].startswith("a spinning")


@pytest.mark.parametrize("seed", range(10))
def test_the_reader_names_a_shard_that_is_cut_or_flipped(split, seed):
    dice, path = random.Random(seed), split / "shard_000001.tar.zst"
    offset = dice.randrange(path.stat().st_size - 30)
    if seed % 2:
        flip_byte(path, offset)
    else:
        path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(ShardError, match=r"shard_000001.tar.zst: (has changed|is cut short)"):
        list(ShardDataset(split))


def test_a_damaged_index_or_a_newer_manifest_is_refused(split):
    flip_byte(split / "index.npy", 200)
    with pytest.raises(ShardError, match=r"index\.npy"):
        ShardDataset(split)
    manifest = split / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(DataError, match="Upgrade everyrank"):
        ShardDataset(split)


@pytest.mark.parametrize("layout", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("seed", range(5))
def test_the_tar_walk_agrees_with_tarfile_and_notices_any_cut(layout, seed):
    dice, members = random.Random(seed), {}
    for number in range(12):
        folders = [
            "".join(dice.choices("aé 猫.", k=dice.randint(1, 15))) for _ in range(number % 4)
        ]
        size = dice.choice([0, 1, 511, 512, 513, 3000])
        members["/".join([*folders, f"{number}.pkl"])] = dice.randbytes(size)
    data = tar_of(members, layout)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [(member.name, archive.extractfile(member).read()) for member in archive]
        end = archive.offset + 1024
    assert list(tar.members(io.BytesIO(data), *UNLIMITED)) == expected
    for cut in [*range(0, end, 512), *dice.sample(range(end), 20)]:
        with pytest.raises(ShardError, match="cut short"):
            list(tar.members(io.BytesIO(data[:cut]), *UNLIMITED))


def test_the_order_is_fixed_for_good():
    # Stored runs are reproduced from this order, so it must never change.
    assert permutation(8, "fingerprint", 42, 1).tolist() == [5, 1, 2, 3, 0, 6, 4, 7]


@pytest.mark.parametrize("seed", range(20))
def test_packing_and_windows_lose_no_token(seed):
    dice = np.random.RandomState(seed)
    lengths, width = dice.randint(1, 60, dice.randint(1, 30)), dice.randint(1, 40)
    order = dice.permutation(len(lengths))
    expected = [(piece, at) for piece in order for at in range(lengths[piece])]
    for kind in (Windows, Packed):
        plan = kind(order, lengths[order], width)
        rows = [plan[number] for number in range(len(plan))]
        assert [(p, at) for row in rows for p, a, b in row for at in range(a, b)] == expected
        sizes = [sum(stop - start for _, start, stop in row) for row in rows]
        assert 0 < min(sizes) <= max(sizes) <= width
    assert set(sizes[:-1]) <= {width}


@pytest.mark.parametrize("seed", range(20))
def test_splits_lose_no_remainder_and_keep_equals_together(seed):
    dice = np.random.RandomState(seed)
    count, sizes = dice.randint(20, 300), [0.7, 0.1, 0.2]
    distinct = np.arange(count, dtype=np.uint64)
    chosen = at_random(distinct, sizes, seed)
    assert np.abs(np.bincount(chosen) - count * np.array(sizes)).max() <= 1
    assert (chosen != at_random(distinct, sizes, 99)).any()
    repeated = dice.randint(0, [3, count // 2][seed % 2], count).astype(np.uint64)
    chosen = at_random(repeated, sizes, seed)
    assert len(set(zip(repeated, chosen, strict=True))) == len(set(repeated))
    assert set(chosen) == {0, 1, 2}
