"""Sources at fsspec addresses, in a store that lives in memory, and credentials in addresses."""

import shutil
from unittest.mock import Mock, patch

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile
from helpers import shard, sharded_study, write_study

from everyrank import EveryrankError, load_study
from everyrank.data.sources import downloads
from everyrank.data.sources.text.settings import Text
from everyrank.study.state import StudyState
from everyrank.utils.addresses import without_secrets

CORPUS = {"kind": "text", "source": "memory://lab/corpus"}
PAGES = {f"{n % 2}/{n}.txt": f"This is page {n}.".encode() for n in range(12)}


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES_S", (0, 0))
    store = fsspec.filesystem("memory")
    store.pipe({f"/lab/corpus/{name}": data for name, data in PAGES.items()})
    yield store
    store.rm("/lab", recursive=True)


def fetched(source=CORPUS["source"]):
    files = downloads.fetched_files(Text(kind="text", source=source))
    return {name: path.read_bytes() for name, path in files.items()}


def test_an_address_names_a_folder_an_object_or_a_pattern(store):
    store.pipe("/lab/corpus/.DS_Store", b"clutter")
    assert fetched() == fetched("memory://lab/corpus/") == PAGES
    assert fetched("memory://lab/corpus/1/3.txt") == {"3.txt": PAGES["1/3.txt"]}
    assert fetched("memory://lab/corpus/*/1*.txt").keys() == {"1/1.txt", "0/10.txt", "1/11.txt"}
    assert fetched("memory://lab/corpus/0/[02].txt").keys() == {"0.txt", "2.txt"}
    assert fetched("memory://lab/corpus/**/1?.txt").keys() == {"0/10.txt", "1/11.txt"}
    store.pipe("/lab/[old]/a.txt", b"a")
    assert fetched("memory://lab/[old]") == {"a.txt": b"a"}


def test_a_store_that_reads_ahead_as_the_hubs_does_sends_each_byte_once(store, monkeypatch):
    monkeypatch.setattr(downloads, "RANGE_BYTES", 4)
    data, sent = PAGES["1/3.txt"], []

    class Remote(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            sent.append(data[start:end])
            return sent[-1]

    def cat_file(path, start, end, **options):
        with Remote(store, path, size=len(data), **options) as file:
            file.seek(start)
            return file.read(end - start)

    with patch.object(store, "cat_file", cat_file):
        assert fetched("memory://lab/corpus/1/3.txt") == {"3.txt": data}
    assert b"".join(sent) == data


def test_the_shards_are_those_of_a_local_copy(store, tmp_path):
    store.get("/lab/corpus", str(tmp_path / "copy"), recursive=True)
    assert (
        shard(tmp_path / "a", **CORPUS)[1]
        == shard(tmp_path, kind="text", source=tmp_path / "copy")[1]
    )


def test_planning_fetches_nothing_and_notices_a_change_of_the_same_size(store, tmp_path):
    study = sharded_study(tmp_path, {"d": CORPUS})
    with patch.object(type(store), "cat_file", side_effect=AssertionError):
        assert StudyState(study).dataset("d")
        store.pipe("/lab/corpus/0/2.txt", b"This is page X.")
        assert StudyState(study).dataset("d") is None


def test_the_copy_follows_the_store_and_mends_a_changed_file(store):
    folder = downloads.fetch(Text(**CORPUS))
    store.rm("/lab/corpus/0/2.txt")
    store.pipe("/lab/corpus/new.txt", b"new")
    (folder / "1/3.txt").write_text("edited in the cache")
    assert fetched() == {n: d for n, d in PAGES.items() if n != "0/2.txt"} | {"new.txt": b"new"}


def test_a_cut_transfer_goes_on_where_it_stopped(store, monkeypatch):
    monkeypatch.setattr(downloads, "RANGE_BYTES", 4)
    read, source = store.cat_file, "memory://lab/corpus/1/3.txt"

    def short_after_eight(path, start, end, **_):
        return read(path, start, end - (start >= 8))

    with (
        patch.object(store, "cat_file", short_after_eight),
        pytest.raises(EveryrankError, match="3 bytes came in place of 4"),
    ):
        fetched(source)
    with patch.object(store, "cat_file", Mock(side_effect=read)) as again:
        assert fetched(source) == {"3.txt": PAGES["1/3.txt"]}
    assert [call.kwargs["start"] for call in again.call_args_list] == [8, 12]


def test_an_object_that_changes_during_the_download_is_refused_and_fetched_again(store):
    read = store.cat_file

    def and_overwrite(path, **span):
        data = read(path, **span)
        if path.endswith("/3.txt"):
            store.pipe(path, b"This is page X.")
        return data

    with (
        patch.object(store, "cat_file", and_overwrite),
        pytest.raises(EveryrankError, match=r"1/3\.txt changed during the download"),
    ):
        fetched()
    assert fetched()["1/3.txt"] == b"This is page X."


def test_a_full_disk_is_refused_before_the_download(store):
    with (
        patch.object(shutil, "disk_usage", return_value=Mock(free=10)),
        pytest.raises(EveryrankError, match="Set EVERYRANK_CACHE"),
    ):
        fetched()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/../../outside.txt"], "cannot be a file's path"),
        (["a", "a/b.txt"], "a is an object and a folder too"),
        ([], "holds no object"),
    ],
)
def test_objects_that_cannot_be_files_are_refused(store, names, message):
    entries = [{"name": f"/lab/corpus/{name}", "type": "file", "size": 1} for name in names]
    with (
        patch.object(store, "ls", return_value=entries),
        pytest.raises(EveryrankError, match=message),
    ):
        fetched()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s3://KEY:hunter2/x@lab/corpus", "holds a password"),
        ("az://lab/corpus?sig=hunter2", "holds a password"),
        ("s4://lab/corpus", "no protocol 's4'"),
    ],
)
def test_a_bad_address_is_refused_without_its_secret(tmp_path, source, message):
    with pytest.raises(EveryrankError, match=message) as raised:
        load_study(write_study(tmp_path, {"d": CORPUS | {"source": source}}))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("https://me:a/b@example.org/t.csv", "https://***@example.org/t.csv"),
        ("https://token@example.org:8080/t.csv", "https://***@example.org:8080/t.csv"),
        ("https://example.org/t.csv?dl=1&sig=abc", "https://example.org/t.csv?dl=1&sig=***"),
        ("https://example.org:8080/data@v1/t.csv", "https://example.org:8080/data@v1/t.csv"),
    ],
)
def test_only_the_secrets_of_a_url_are_hidden(address, shown):
    assert without_secrets(address) == shown
