"""The last release's code, taken from git, beside today's: an upgrade changes no run's hash."""

import json
import sys

import pytest
from grpo_lab import experiment as grpo_experiment
from helpers import ROOT, check_out, launch_command, run, write_idx, write_songs

from everyrank.cli import main

RELEASE = "7ebf85f"
pytestmark = pytest.mark.slow
LLAMA = {"width": 32, "heads": 4, "feed_forward": 48, "max_seq_len": 256, "dropout": 0.1}
PIANO = {"task": "piano", "dataset": "songs", "global_batch": 3, "micro_batch": 1, "steps": 8}
EXPERIMENTS = {
    "cnn": {"task": "cnn", "dataset": "images", "global_batch": 53, "micro_batch": 11, "epochs": 2},
    "mlp": {"task": "mlp", "dataset": "rows", "tensor_parallel": 2, "micro_batch": 5},
    "piano": PIANO | {"clip_norm": 0.5, "keep_best": False, "model": LLAMA | {"transpose": 2}},
    "own": {"task": "examples/mesh_task.py:MeshTask", "dataset": "shapes", "steps": 4},
}
NAMES = [*EXPERIMENTS, "grpo"]
RENAMED = {"launch.rank": "workflow.launch.rank", "parallel.ranks": "core.ranks"}
RENAMED |= {"sources.build": "study.jobs", "training.job": "train.job"}
# Shards and trains a whole study in one launch, with the release's names of modules.
WHOLE_STUDY = """
import json, sys
import torch.distributed as dist
from everyrank import load_study
from everyrank.launch.rank import run_as_rank
from everyrank.parallel.ranks import Ranks
from everyrank.sources.build import shard_dataset
from everyrank.training.job import Job, train

def main():
    study = load_study("study.yaml", overrides=json.loads(sys.argv[1]))
    if Ranks().rank == 0:
        for name in study.datasets:
            shard_dataset(study, name)
    dist.barrier()
    for run in study.runs:
        train(Job.from_study(study, run))

run_as_rank(main)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if run("git", "cat-file", "-e", RELEASE, cwd=ROOT, check=False).returncode:
        pytest.skip(f"needs a git clone that has the commit {RELEASE}")
    folder = check_out(RELEASE, tmp_path_factory.mktemp("release") / RELEASE)
    environment = {"PYTHONPATH": str(folder / "src")}
    where = run(
        sys.executable, "-c", "import everyrank; print(everyrank.__file__)", env=environment
    )
    assert where.stdout.startswith(str(folder))
    return environment


@pytest.fixture(scope="module")
def lab(release, tmp_path_factory, tiny):
    """A folder made by the release's `everyrank init`, where both versions have run one study."""
    folder = tmp_path_factory.mktemp("upgrade") / "lab"
    run(sys.executable, "-m", "everyrank.cli", "init", folder, env=release)
    write_idx(folder / "images")
    datasets = {
        "images": {"kind": "images", "source": "images"},
        "songs": {"kind": "midi", "source": write_songs(folder / "songs").name},
        "rows": {"kind": "table", "source": "demo-table"},
        "shapes": {"kind": "meshes", "source": "demo-meshes"},
        "sums": {"kind": "prompts", "source": "sums"},
    }
    rewards = {"rewards": {f"{tiny}/reward.py:digits": 1, "format": 1}}
    experiments = EXPERIMENTS | {"grpo": grpo_experiment(tiny, rewards)}
    (folder / "study.yaml").write_text(
        json.dumps({"datasets": datasets, "experiments": experiments})
    )
    (folder / "whole_study.py").write_text(WHOLE_STUDY)
    launch = [sys.executable, "scripts/launch.py", "--ranks", 2, "whole_study.py"]
    run(*launch, json.dumps({"results": "then"}), cwd=folder, env=release)
    # The changelog's settings for the old behaviour.
    as_then = {"piano": {"keep_best": False, "model": {"shuffle_rows": False}}}
    as_then["mlp"] = {"tensor_slices": None, "model": {"activation": "none"}}
    as_then["mlp"]["optimizer"] = {"lr": 0.001}
    script = WHOLE_STUDY
    for then, now in RENAMED.items():
        script = script.replace(f"everyrank.{then} ", f"everyrank.{now} ")
    (folder / "whole_study.py").write_text(script)
    now = json.dumps({"results": "now", "experiments": as_then})
    run(*launch_command(2, "whole_study.py", now), cwd=folder)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_the_same_study_gives_the_same_bytes(lab, name):
    then, now = (lab / results / "runs" / name / "default" for results in ("then", "now"))
    assert "code" not in json.loads((then / "result.json").read_text()), "the release wrote it"
    assert (then / "model.safetensors").read_bytes() == (now / "model.safetensors").read_bytes()
    steps = json.loads((now / "steps.json").read_text())["steps"]
    released = json.loads((then / "steps.json").read_text())["steps"]
    assert [{k: v for k, v in step.items() if k in released[0]} for step in steps] == released
    assert name != "piano" or max(step["grad_norm"] for step in steps) > 0.5, "it was clipped"


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_reproduce_confirms_the_old_run(lab, name, monkeypatch):
    monkeypatch.chdir(lab)
    ranks = "2" if name == "mlp" else "1"
    assert main(["reproduce", f"then/runs/{name}/default", "--world-size", ranks]) == 0
