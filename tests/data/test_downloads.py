"""Downloads, against a loopback server with faults."""

import hashlib
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import SHARED, files_in, needs_shared, shard, snakemake, write_study

from everyrank.data.sources import downloads
from everyrank.data.sources.images.settings import Images
from everyrank.data.sources.meshes.settings import Meshes
from everyrank.data.sources.registry import KINDS, kind_named
from everyrank.data.sources.table.settings import Table
from everyrank.utils.errors import DataError

BODY = b"x,label\n" + b"".join(b"%d,%d\n" % (n, n % 2) for n in range(30_000))
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults else None
        body = server.content(self.path)
        if body is None or fault == "busy":
            return self.send_error(404 if body is None else 503)
        if isinstance(fault, tuple):
            self.send_response(429)
            self.send_header(*fault)
            return self.end_headers()
        ranged = self.headers["Range"] and fault != "no ranges"
        body = body[int(self.headers["Range"][6:-1]) :] if ranged else body
        self.send_response(206 if ranged else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(
            {"cut": body[:150_000], "soon cut": body[:70_000], "wrong": body[::-1]}.get(fault, body)
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES_S", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.content = [], [], {"/good/t.csv": BODY}.get
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def table_at(server, folder="good", **settings):
    return Table(kind="table", source=f"{server.url}/{folder}/t.csv", sha256=SHA256, **settings)


def serve_built_in(monkeypatch, server, name):
    (kind,) = (kind for kind in KINDS if name in kind_named(kind).built_in)
    built_in = kind_named(kind).built_in
    monkeypatch.setitem(built_in, name, replace(built_in[name], mirrors=(server.url,)))
    return kind_named(kind)(kind=kind, source=name)


@pytest.mark.parametrize("faults", [[], ["busy", "busy"], ["wrong"], ["cut", "no ranges"]])
def test_the_file_arrives_whole_and_is_then_cached(server, faults):
    server.faults += faults
    assert (downloads.fetch(table_at(server)) / "t.csv").read_bytes() == BODY
    assert server.faults == []
    server.requests.clear()
    assert (downloads.fetch(table_at(server)) / "t.csv").read_bytes() == BODY
    assert server.requests == []


def test_a_cut_transfer_resumes(server):
    server.faults.append("cut")
    assert (downloads.fetch(table_at(server)) / "t.csv").read_bytes() == BODY
    assert 100_000 < int(server.requests[1][1][6:-1]) <= 150_000


def test_a_token_in_a_url_is_sent_and_never_stored(server, tmp_path, capsys):
    server.content = {"/t.csv?token=hunter2": BODY[:400].rpartition(b"\n")[0]}.get
    sha256 = hashlib.sha256(server.content("/t.csv?token=hunter2")).hexdigest()
    source = f"{server.url}/t.csv?token=hunter2"
    record, _ = shard(tmp_path, kind="table", source=source, sha256=sha256)
    assert record["settings"]["source"].endswith("token=***")
    assert not any(b"hunter2" in data for data in files_in(tmp_path / "results").values())
    assert "hunter2" not in "".join(capsys.readouterr())


def test_mirrors_are_tried_in_turn(server):
    mirrors = (f"{server.url}/gone", f"{server.url}/good/")
    downloads.fetch(table_at(server, "home", mirrors=mirrors))
    assert [path for path, _ in server.requests] == ["/gone/t.csv", "/good/t.csv"]


def test_a_wrong_file_never_enters_the_cache_and_a_damaged_one_is_replaced(server):
    server.faults += ["wrong"] * 3
    with pytest.raises(DataError, match=f"not {SHA256}"):
        downloads.fetch(table_at(server))
    path = downloads.cache_folder(table_at(server)) / "t.csv"
    assert not path.exists()
    path.write_bytes(b"rotten")
    downloads.fetch(table_at(server))
    assert path.read_bytes() == BODY


def test_offline_the_message_says_which_file_goes_where(server, monkeypatch, capsys):
    serve_built_in(monkeypatch, server, "mnist")
    server.shutdown()
    server.server_close()
    dataset = Images(kind="images", source="mnist")
    with pytest.raises(DataError) as raised:
        downloads.fetch(dataset)
    folder = downloads.cache_folder(dataset)
    assert f"put it at {folder / 'train-images-idx3-ubyte.gz'}" in str(raised.value)
    assert "t10k-labels-idx1-ubyte.gz" in str(raised.value)
    assert "licence: CC BY-SA 3.0" in capsys.readouterr().out


def test_a_set_of_files_with_the_wrong_joint_checksum_is_refused(server, monkeypatch):
    serve_built_in(monkeypatch, server, "kenney-meshes")
    server.content = lambda path: b"not a mesh"
    with pytest.raises(DataError, match="do not have the checksum of kenney-meshes"):
        downloads.fetch(Meshes(kind="meshes", source="kenney-meshes"))


@pytest.mark.slow
def test_the_pipeline_downloads_and_shards_a_url(server, tmp_path):
    dataset = table_at(server).model_dump(mode="json", exclude_unset=True)
    output = snakemake(write_study(tmp_path, {"rows": dataset}), "shard_rows").stdout
    assert "30,000 found" in output
    assert "B/s" in (tmp_path / "results/logs/download/rows.log").read_text()
    assert len(server.requests) == 1


@needs_shared
def test_built_in_checksums_match_the_real_files(server, monkeypatch, tmp_path):
    folders = {"kenney-meshes": "meshes/kenney", "pop909": "pop909", "gsm8k": "gsm8k"}
    for name, folder in folders.items():
        dataset = serve_built_in(monkeypatch, server, name)
        server.content = lambda path, at=SHARED / folder: (at / path.split("/")[-1]).read_bytes()
        fetched = downloads.fetch(dataset)
        assert all((fetched / file).exists() for file in dataset.origin.files)
    assert shard(tmp_path, kind="meshes", source="kenney-meshes")[0]["found"] == 15


@pytest.mark.parametrize(("asked", "seconds"), [("7", 7), (40, 40), ("86400", 300), (-40, 0)])
def test_retry_after_is_honoured_within_a_bound(server, monkeypatch, asked, seconds):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    date = isinstance(asked, int) and formatdate(time.time() + asked, usegmt=True)
    server.faults.append(("Retry-After", date or asked))
    assert (downloads.fetch(table_at(server)) / "t.csv").read_bytes() == BODY
    assert sum(pauses) == pytest.approx(seconds, abs=3)


@pytest.mark.parametrize("fault", ["busy", "cut", "wrong", ("Retry-After", "soon")])
def test_each_further_attempt_follows_a_longer_pause(server, monkeypatch, fault):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(downloads, "PAUSES_S", (1, 2))
    server.faults += [fault, "busy"]
    assert (downloads.fetch(table_at(server)) / "t.csv").read_bytes() == BODY
    assert pauses == [1, 2]


def test_a_transfer_that_gets_further_is_not_given_up(server):
    server.faults += ["soon cut"] * 3
    assert (downloads.fetch(table_at(server)) / "t.csv").read_bytes() == BODY
