"""The ZeRO stages, and starting under accelerate."""

import sys

import pytest
from grpo_lab import assert_follows, experiment, needs, study_of
from helpers import ROOT, on_ranks, result_of, run, sharded_study, steps_of, write_songs
from safetensors.torch import load_file

from everyrank.tasks.grpo.settings import Grpo
from everyrank.train.environment import refuse_conflicting_config
from everyrank.utils.errors import StudyError


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3"}, "asks for strategy: zero3"),
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_CONFIG_FILE": "ds.json"}, "does not read"),
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}, "offload"),
        ({"USE_FSDP": "true"}, "asks for strategy: fsdp"),
        ({"MIXED_PRECISION": "fp16"}, "asks for precision: fp16"),
    ],
)
def test_an_accelerate_config_is_never_ignored(monkeypatch, config, message):
    for key, value in config.items():
        monkeypatch.setenv(f"ACCELERATE_{key}", value)
    with pytest.raises(StudyError, match=message):
        refuse_conflicting_config(Grpo(task="grpo", dataset="sums", strategy="zero2"))


@pytest.mark.slow
@needs("deepspeed")
@pytest.mark.parametrize(
    ("offload", "steps"),
    [(False, 4), *(pytest.param(offload, 20, marks=pytest.mark.long) for offload in (False, True))],
)
def test_zero_stages_follow_one_process_and_resume(grpo_runs, tiny, tmp_path, offload, steps):
    llama = {"width": 32, "heads": 4, "feed_forward": 48, "max_seq_len": 24, "tie_embeddings": True}
    piano = {"task": "piano", "dataset": "songs", "steps": steps, "model": llama, "clip_norm": 0.5}
    piano |= {"global_batch": 9, "micro_batch": 2, "checkpoint_every": steps // 2}
    silent = {"rewards": {"format": 1}, "kl": 0}
    variants = {stage: {"strategy": stage, "offload": offload} for stage in ("zero2", "zero3")}
    experiments = {"piano": piano, "silent": experiment(tiny, silent, strategy="zero3")}
    for name, variant in variants.items():
        experiments |= {name: experiment(tiny, **variant), f"piano_{name}": piano | variant}
    datasets = {"sums": {"kind": "prompts", "source": "sums"}}
    datasets["songs"] = {"kind": "midi", "source": write_songs(tmp_path / "songs")}
    study = sharded_study(tmp_path, datasets, experiments)
    on_ranks(2, study, *experiments)
    for name in variants:
        assert_follows(study, name, grpo_runs, "one")
        assert_follows(study, f"piano_{name}", study, "piano")
    assert all(step["no_signal"] == 1 for step in steps_of(study, "silent"))
    adapter = load_file(study.run("zero3").folder / "adapter_model.safetensors")
    assert min(tensor.abs().sum() for tensor in adapter.values()) > 0

    (checkpoint,) = study.run("piano_zero3").folder.glob(f"checkpoints/step-{steps // 2:08}-*")
    resumed = {
        s: piano | {"strategy": s, "resume_from": checkpoint} for s in ("zero2", "zero3", "exact")
    }
    later = sharded_study(tmp_path / "later", datasets, resumed)
    on_ranks(3, later, *resumed)
    for name in resumed:
        assert_follows(later, name, study, "piano")


@pytest.mark.long
@needs("deepspeed")
def test_the_script_starts_under_accelerate_launch(tiny, tmp_path):
    study = study_of(
        tmp_path, {name: experiment(tiny, strategy=name) for name in ("exact", "zero3")}
    )
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
    launch += ["--use_deepspeed", "--zero_stage=3", "--main_process_ip=127.0.0.1"]
    launch += ["--main_process_port=29733", ROOT / "scripts/train.py", study.files[0]]
    assert "a step has 5 rows" in run(*launch, "zero3").stdout
    assert result_of(study, "zero3")["world_size"] == 2
    assert "make the two agree" in run(*launch, "exact", check=False).stdout
