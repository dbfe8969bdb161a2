"""`run_study`, from a script and on a notebook's kernel."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest
from helpers import ROOT, wait_until

from everyrank import EveryrankError, run_study

pytestmark = pytest.mark.slow
ROWS = {"kind": "table", "source": "demo-table", "audit": {"world_size": 1, "workers": 0}}


def study(task, **settings):
    own = {"task": f"{ROOT}/tests/support/{task}", "dataset": "rows", "steps": 4} | settings
    return {"datasets": {"rows": ROWS}, "experiments": {"e": own}}


def test_a_failure_raises_the_jobs_own_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EveryrankError, match=r"^rank 0: \S+ sets the optimizer's learning rate"):
        run_study(study("research_tasks.py:WithScheduler"))
    with pytest.raises(EveryrankError, match="put a class in a file"):
        run_study(study("any", model={"layer": dict}))


def test_a_urls_token_is_not_left_in_the_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVERYRANK_CACHE", str(tmp_path / "cache"))
    (tmp_path / "t.txt").write_bytes(text := b"one\ntwo\nthree\nfour\nfive\n")
    with (
        HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as http,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(http.serve_forever)
        given = {"kind": "text", "sample_per": "line", "sha256": sha256(text).hexdigest()}
        given["source"] = f"http://127.0.0.1:{http.server_port}/t.txt?token=hunter2"
        try:
            run_study({"datasets": {"t": given | {"audit": ROWS["audit"]}}})
        finally:
            http.shutdown()
    files = [path for path in tmp_path.glob("results/**/*") if path.is_file()]
    assert files
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_an_interrupt_leaves_no_rank_and_the_same_call_resumes(tmp_path, monkeypatch):
    given = study("mortal_task.py:Mortal", world_size=2, steps=200, evaluate_every=0)
    given["experiments"]["e"] |= {"global_batch": 13, "micro_batch": 7}
    (tmp_path / "study.json").write_text(json.dumps(given))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAULTS", "slow,0,loss,1")
    # A shell starts a background job, as these tests may be, with SIGINT ignored.
    script = "import everyrank, signal; signal.signal(2, signal.default_int_handler)"
    job = psutil.Popen([sys.executable, "-c", f"{script}; everyrank.run_study('study.json')"])
    wait_until((tmp_path / "results/runs/e/default/progress.json").exists)
    started = job.children(recursive=True)
    job.send_signal(signal.SIGINT)
    assert job.wait(60)
    assert not psutil.wait_procs(started, 5)[1]
    monkeypatch.delenv("FAULTS")
    runs = run_study(given)["runs"]
    assert 0 < runs["resumed_from_step"].item() < runs["steps"].item() == 200


def test_the_shipped_notebook_runs_on_a_real_kernel(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "examples/tuning.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "<iframe srcdoc=" in pages
    assert "is best by validation" in pages
    assert "weights_sha256" in pages
