"""The pipeline on a corpus in a real S3 server."""

import gzip
import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import fsspec
import pytest
from helpers import files_in, result_of, run, sharded_study, snakemake, write_study
from s3_server import HOST, KEY, SECRET, s3_server

from everyrank import load_study

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("weed") and find_spec("s3fs")), reason="needs SeaweedFS and the s3 extra"
    ),
]
OBJECTS = 1100  # S3 lists 1,000 at a time.
TINY = {"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "intermediate_size": 16}
LM = {"task": "lm", "dataset": "web", "steps": 2, "max_test_samples": 2, "parity_steps": 0}
LM |= {"global_batch": 4, "micro_batch": 2, "model": {"config": TINY, "max_seq_len": 32}}


def document(text):
    return gzip.compress(json.dumps({"text": text}).encode(), mtime=0)


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    with s3_server(tmp_path_factory.mktemp("s3")) as relay:
        monkeypatch.setenv("no_proxy", HOST)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{relay.server_address[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield relay


def test_a_corpus_is_fetched_once_tokenized_in_parts_and_trained_on(server, tmp_path, monkeypatch):
    store, local = fsspec.filesystem("s3", skip_instance_cache=True), tmp_path / "local"
    objects = {f"{n % 3}/{n}.jsonl.gz": document(f"This is page {n}.") for n in range(OBJECTS)}
    store.mkdir("lab")
    store.pipe({f"lab/corpus/{name}": data for name, data in objects.items()}, batch_size=8)
    store.pipe("lab/corpus-old/0.jsonl.gz", document("Its name only begins alike."))
    for name, data in objects.items():
        (local / name).parent.mkdir(parents=True, exist_ok=True)
        (local / name).write_bytes(data)
    web = {"kind": "text", "source": "s3://lab/corpus", "jobs": 2, "shard_samples": 300}
    web["audit"] = {"world_size": 1, "workers": 0}
    study = write_study(tmp_path / "study", {"web": web}, {"e": LM})

    snakemake(study, "--dry-run")
    assert server.fetched == []

    server.cuts["corpus/1/7.jsonl.gz"] = 2
    output = snakemake(study).stdout
    assert server.cuts == {"corpus/1/7.jsonl.gz": 0}
    assert len(server.fetched) == OBJECTS + 2
    assert "tokenize_web.part" in output
    loaded = load_study(study)
    assert all(check["passed"] for check in result_of(loaded, "e")["checks"])
    from_disk = sharded_study(tmp_path / "disk", {"web": web | {"source": local}})
    for split in ("train", "test"):
        ours, theirs = (files_in(s.layout.data("web") / split) for s in (loaded, from_disk))
        assert ours == theirs

    server.fetched.clear()
    assert "Nothing to be done" in snakemake(study).stdout
    store.pipe("lab/corpus/2/5.jsonl.gz", document("This is page X."))
    assert f"{OBJECTS:,} found" in snakemake(study, "shard_web").stdout
    assert server.fetched == ["corpus/2/5.jsonl.gz"]
    assert files_in(loaded.layout.data("web") / "train") != files_in(
        from_disk.layout.data("web") / "train"
    )

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "-wrong")
    refused = run(sys.executable, "-m", "everyrank", "download", study, "web", check=False).stdout
    assert "s3://lab/corpus: cannot be listed" in refused
    written = files_in(study.parent) | files_in(Path(os.environ["EVERYRANK_CACHE"]))
    for content in (*written.values(), output.encode(), refused.encode()):
        assert SECRET.encode() not in content
        assert KEY.encode() not in content


def test_a_public_bucket_needs_no_credentials(server, tmp_path, monkeypatch):
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    store.mkdir("public")
    store.pipe({f"public/c4/part-{n}.jsonl.gz": document(f"Page {n}.") for n in range(12)})
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    study = write_study(tmp_path, {"d": {"kind": "text", "source": "s3://public/c4/part-?.*"}})
    assert "10 found" in run(sys.executable, "-m", "everyrank", "shard", study, "d").stdout
