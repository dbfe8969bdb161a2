"""`portable: true`: what it refuses, and that a run never goes on without its pins."""

import json
import os
import sys

import pytest
from helpers import run, sharded_study, train_here, write_study

from everyrank import load_study
from everyrank.cli.reproduce import explain
from everyrank.cli.reproduce.command import reproduce
from everyrank.study import portability
from everyrank.utils.errors import StudyError, TrainingError

ROWS = {"rows": {"kind": "table", "source": "demo-table"}}
PLAIN = {"task": "mlp", "dataset": "rows", "steps": 4, "global_batch": 8, "micro_batch": 4}
PORTABLE = PLAIN | {"portable": True}

PIN_TOO_LATE = """
import os, torch
from everyrank.study.portability import with_pins
from everyrank.train.portable import unpinned

(torch.ones(64, 64) @ torch.ones(64, 64)).exp()
print(unpinned())
os.environ.update(with_pins(os.environ))
print(unpinned())
"""
TASK_THAT_UNPINS = """
import torch
from everyrank import Task

class Unpins(Task):
    def build_model(self):
        torch.backends.mkldnn.enabled = True
        return torch.nn.Linear(16, 1)

    def loss(self, model, batch):
        return model(batch["features"]).sum()
"""


pytestmark = pytest.mark.skipif(
    "avx2" not in portability.processor_flags(), reason="needs an x86-64 processor with AVX2"
)


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"device": "cuda"}, "device: cpu"),
        ({"precision": "bf16"}, "precision: fp32"),
        ({"precision": "auto"}, "precision: fp32"),
    ],
)
def test_settings_that_depend_on_the_hardware_are_refused_with_the_study(tmp_path, change, fix):
    with pytest.raises(StudyError, match=rf"(?s)study\.yaml.*portable.*{fix}"):
        load_study(write_study(tmp_path, ROWS, {"e": PORTABLE | change}))


def test_deepspeed_is_refused(tmp_path):
    settings = load_study(write_study(tmp_path, ROWS, {"e": PORTABLE})).run("e").settings
    with pytest.raises(StudyError, match="DeepSpeed compiles"):
        portability.refuse_unportable(settings.model_copy(update={"strategy": "zero2"}))


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (lambda patch: patch.setattr("platform.machine", lambda: "aarch64"), "Linux on aarch64"),
        (
            lambda patch: patch.setattr(portability, "processor_flags", lambda: {"avx", "fma"}),
            "lacks AVX2",
        ),
        (lambda patch: patch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-FMA"), "GLIBC_TUNABLES"),
    ],
)
def test_another_machine_is_refused_by_the_study_and_the_rank(tmp_path, monkeypatch, plant, cause):
    study = sharded_study(tmp_path, ROWS, {"e": PORTABLE})
    plant(monkeypatch)
    with pytest.raises(StudyError, match=cause):
        load_study(*study.files)
    with pytest.raises(StudyError, match=cause):  # A cluster's node may differ from its front end.
        train_here(study)


def test_reproduce_refuses_another_machine_before_it_launches(tmp_path, monkeypatch):
    study = sharded_study(tmp_path, ROWS, {"e": PLAIN})
    train_here(study)
    path = study.run("e").folder / "result.json"
    path.write_text(path.read_text().replace('"portable": false', '"portable": true'))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(StudyError, match=r"cannot be reproduced here.*aarch64"):
        reproduce(path.parent)


def test_reproduce_does_not_blame_the_hardware_for_a_portable_run():
    settings = {"portable": True, "strategy": "exact"}
    then, now = (
        {"settings": settings, "environment": {"processor": processor, "torch": version}}
        for processor, version in (("Intel", "2.13"), ("AMD", "2.14"))
    )
    assert "should not matter under portable. Look at torch." in explain.causes(then, now, [], [])


def test_one_process_cannot_mix_portable_runs_with_others(tmp_path, monkeypatch):
    study = sharded_study(tmp_path, ROWS, {"e": PORTABLE, "plain": PLAIN})
    with pytest.raises(TrainingError, match="was started without"):
        train_here(study)
    monkeypatch.setenv(portability.PINNED, "1")
    with pytest.raises(TrainingError, match="a process of its own"):
        train_here(study, "plain")


def test_pins_that_came_too_late_are_found_in_each_library():
    others = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "AUTO", "OPENBLAS_CORETYPE": "Nehalem"}
    before, after = run(sys.executable, "-c", PIN_TOO_LATE, env=others).stdout.splitlines()[-2:]
    assert "the variable MKL_CBWR" in before
    assert "the variable" not in after
    for library in ("torch's own kernels", "MKL", "oneDNN", "NNPACK", "NumPy's own", "OpenBLAS"):
        assert library in after


def everyrank(*arguments, **options):
    return run(sys.executable, "-m", "everyrank", *arguments, **options).stdout


@pytest.mark.slow
def test_a_run_by_hand_is_pinned_over_the_users_variables_and_replays_on_two_ranks(tmp_path):
    study = sharded_study(tmp_path, ROWS, {"e": PORTABLE | {"checkpoint_every": 2}})
    own = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "AUTO", "MKL_ENABLE_INSTRUCTIONS": "AVX"}
    everyrank("train", *study.files, "e", env=own)
    folder = study.run("e").folder
    environment = json.loads((folder / "result.json").read_text())["environment"]
    assert environment["instructions"] == "AVX2"
    assert environment["libc"] == os.confstr("CS_GNU_LIBC_VERSION")
    output = everyrank("reproduce", folder, "--from-step", 2, "--world-size", 2)
    assert "tensors are the same, bit for bit" in output


@pytest.mark.slow
def test_a_task_that_undoes_a_pin_gets_no_result(tmp_path):
    (tmp_path / "task.py").write_text(TASK_THAT_UNPINS)
    study = sharded_study(tmp_path, ROWS, {"e": PORTABLE | {"task": f"{tmp_path}/task.py:Unpins"}})
    output = everyrank("train", *study.files, "e", check=False)
    assert "these are not pinned:\n  - oneDNN" in output
    assert not (study.run("e").folder / "result.json").exists()
