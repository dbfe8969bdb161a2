"""Small portable runs of every task have the hashes that release 68737ac gave them.

An upgrade keeps stored results on the claim that it changes no bits, and this guards the claim.
To store another release's hashes, run this file with that release's `src` on PYTHONPATH.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STORED = HERE.parent / "released" / "hashes.json"
LIBRARIES = ("torch", "transformers", "peft", "numpy", "miditok")


@pytest.mark.slow
def test_every_task_has_its_stored_hash():
    from helpers import run

    from everyrank.study.portability import processor_flags

    stored = json.loads(STORED.read_text())
    if stored["versions"] != {name: version(name) for name in LIBRARIES}:
        pytest.skip("the hashes hold for the versions in constraints.txt")
    if not {"avx2", "fma"} <= processor_flags():
        pytest.skip("portable needs AVX2 and FMA")
    assert json.loads(run(sys.executable, __file__).stdout.splitlines()[-1]) == stored


def hashes():
    """It imports by the released names, so that a release can run it too."""
    from everyrank.workflow.launch.rank import restart_pinned

    restart_pinned()
    from everyrank import load_study
    from everyrank.cli.doctor.trial_study import make_study
    from everyrank.train.job import Job, train

    with tempfile.TemporaryDirectory() as folder:
        path = make_study(Path(folder), "cpu")[0].files[0]
        document = json.loads(path.read_text())
        own = {"task": f"{HERE.parent}/support/ordinary_tasks.py:WithPlan"}
        trials = document["experiments"] | {"custom": document["experiments"]["mlp"] | own}
        for name, lr in (("grpo", 1e-4), ("mlp", 1e-3)):  # The defaults of that release.
            trials[name]["optimizer"] = {"lr": lr}
        document["experiments"] = {
            name: trials[name] | {"portable": True, "precision": "fp32", "keep_best": False}
            for name in ("cnn", "mlp", "piano", "lm", "grpo", "custom")
        }
        path.write_text(json.dumps(document))
        study = load_study(path)
        return {r.experiment: train(Job.from_study(study, r))["weights_sha256"] for r in study.runs}


if __name__ == "__main__":
    print(json.dumps({"versions": {name: version(name) for name in LIBRARIES}, "hashes": hashes()}))
