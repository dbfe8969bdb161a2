"""The full study, cut down by config/rehearsal.yaml, on real files; and `everyrank doctor`."""

import hashlib
import json
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import ROOT, SHARED, needs_shared, run, snakemake_command

from everyrank import load_tables

pytestmark = pytest.mark.long
FOLDERS = {"gsm8k": "gsm8k", "pop909": "pop909", "kenney": "meshes/kenney"}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve the real files on loopback."""
    shutil.make_archive(tmp_path / "mnist", "zip", SHARED / "mnist")

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            folder, name = path.split("/")[1], Path(path).name
            return str(SHARED / FOLDERS[folder] / name if folder in FOLDERS else tmp_path / name)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@needs_shared
def test_the_rehearsal_runs_from_the_downloads_to_the_report(mirror, tmp_path):
    """MNIST's test split stands for all of it, POP909 for MAESTRO, and SmolLM2 for Qwen3."""
    sha256 = hashlib.sha256((tmp_path / "mnist.zip").read_bytes()).hexdigest()
    few_songs = tmp_path / "songs"  # `performances` downloads and reads all of them.
    few_songs.mkdir()
    for path in sorted((SHARED / "pop909").glob("*.mid"))[:40]:
        shutil.copy(path, few_songs)
    datasets = {
        "digits": {"source": f"{mirror}/mnist.zip", "sha256": sha256},
        "performances": {"source": "pop909", "mirrors": [f"{mirror}/pop909"]},
        "songs": {"source": str(few_songs)},
        "city": {"mirrors": [f"{mirror}/kenney"]},
        "problems": {"mirrors": [f"{mirror}/gsm8k"]},
    }
    experiments = {"grpo": {"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}}}
    here = tmp_path / "here.yaml"
    here.write_text(json.dumps({"datasets": datasets, "experiments": experiments}))
    files = [ROOT / "config/study.yaml", ROOT / "config/rehearsal.yaml", here]
    results = tmp_path / "results/rehearsal"
    try:
        run(*snakemake_command(None), "--configfile", *files, cwd=tmp_path, seconds=1800)
        tables = load_tables(results)
        runs = tables["runs"].set_index("experiment")
        assert list(runs.index) == [
            "cnn",
            "mlp_tp",
            "mlp_one_rank",
            "piano_tp",
            "piano",
            "grpo",
            "duet",
        ]
        assert runs.loc[["mlp_tp", "mlp_one_rank"], "weights_sha256"].nunique() == 1
        assert set(runs["status"]) == {"finished"}
        assert runs.loc["piano", "parameters"] > 150e6
        assert runs.loc["duet", "test_real_consonance"] > 0
        assert tables["checks"]["passed"].all()
        counts = tables["datasets"].groupby("dataset")["samples"].sum().to_dict()
        real = {"digits": 10_000, "performances": 909, "city": 15, "problems": 8792, "rows": 16}
        assert counts == real | {"songs": 40}
        page = (results / "report.html").read_text()
        assert "checks passed" in page
        assert "generated accompaniment" in page
        (commit,) = json.loads((results / "pins.json").read_text())["commits"].values()
        assert commit in (results / "runs/grpo/default/result.json").read_text()
    finally:
        shutil.rmtree(results / "runs", ignore_errors=True)  # Gigabytes, which pytest would keep.


def test_the_doctor_says_what_held_and_what_it_could_not_try():
    output = run(sys.executable, "-m", "everyrank", "doctor", "--device", "cpu").stdout
    for task in ("cnn", "mlp", "piano", "piano_sdpa", "grpo"):
        assert f"held       {task}: all checks passed, one hash on 1 and 2 ranks" in output
    assert "not tried  CUDA" in output
    assert " 0 failed" in output
