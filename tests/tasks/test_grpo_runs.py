"""Whole GRPO runs: their bits, checks, files and tables."""

import shutil
from importlib.metadata import version

import pytest
import torch
from grpo_lab import assert_follows, experiment, study_of
from helpers import checks_of, flip_byte, result_of, steps_of, train_here
from peft import PeftModel
from transformers import AutoModelForCausalLM

from everyrank import load_tables
from everyrank.report.closing import closing_lines
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.state import StudyState

pytestmark = pytest.mark.slow


def test_exact_gives_the_same_adapter_on_one_rank_and_two(grpo_runs):
    one, two = (
        grpo_runs.run(name).folder / "adapter_model.safetensors" for name in ("one", "exact")
    )
    assert one.read_bytes() == two.read_bytes()
    assert steps_of(grpo_runs, "one") == steps_of(grpo_runs, "exact")


@pytest.mark.parametrize(("name", "whole"), [("sharded", "one"), ("full_sharded", "full")])
def test_sharded_weights_change_no_bit(grpo_runs, name, whole):
    assert len({result_of(grpo_runs, each)["weights_sha256"] for each in (name, whole)}) == 1


@pytest.mark.parametrize("strategy", ["exact", "ddp", "fsdp", "in_parts"])
def test_each_strategy_passes_parity_and_follows_one_process(grpo_runs, strategy):
    assert_follows(grpo_runs, strategy, grpo_runs, "one")


def test_parity_does_not_apply_without_a_gradient(grpo_runs):
    checks = [checks_of(result_of(grpo_runs, name))["parity"] for name in ("silent", "one")]
    assert [check["applies"] for check in checks] == [False, True]


def test_parity_waits_for_a_step_with_a_signal(grpo_runs):
    first = next(step["step"] for step in steps_of(grpo_runs, "late") if not step["no_signal"])
    check = checks_of(result_of(grpo_runs, "late"))["parity"]
    assert first > 1
    assert (check["applies"], check["passed"]) == (True, True)
    assert check["detail"].startswith("over 2 steps")


def test_a_result_belongs_to_the_content_of_its_base_model(grpo_runs, tiny):
    assert StudyState(grpo_runs).result(grpo_runs.run("one"))["environment"]["peft"] == version(
        "peft"
    )
    flip_byte(tiny / "model.safetensors", -1)
    after_a_change = StudyState(grpo_runs).result(grpo_runs.run("one"))
    flip_byte(tiny / "model.safetensors", -1)
    assert after_a_change is None


def test_a_hub_model_stays_at_the_commit_that_was_first_used(tiny, tmp_path, monkeypatch):
    """The hub is stood in for by its own offline cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--lab--tiny"

    def publish(commit):
        shutil.copytree(tiny, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    study = study_of(tmp_path, {"e": experiment(tiny, {"name": "lab/tiny"}, epochs=None, steps=1)})
    publish("a" * 40)
    first = train_here(study)
    publish("b" * 40)
    flip_byte(repository / "snapshots" / ("b" * 40) / "model.safetensors", -1)
    second = train_here(study, force=True)
    assert first["revisions"] == second["revisions"] == {"lab/tiny": "a" * 40}
    assert first["weights_sha256"] == second["weights_sha256"]
    study.layout.pins.unlink()
    assert train_here(study)["weights_sha256"] != first["weights_sha256"]


def test_peft_loads_the_adapter_and_the_merged_model_agrees(grpo_runs, tiny):
    folder, prompt = grpo_runs.run("one").folder, torch.tensor([[3, 4, 5]])
    base = AutoModelForCausalLM.from_pretrained(tiny)
    before = base(prompt).logits
    adapted = PeftModel.from_pretrained(base, folder)(prompt).logits
    assert (adapted - before).abs().max() > 0.01
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")(prompt).logits
    torch.testing.assert_close(merged, adapted, rtol=0, atol=1e-4)
    result = result_of(grpo_runs, "one")
    assert (result["status"], result["output_dir"]) == ("finished", str(folder))
    tuned = AutoModelForCausalLM.from_pretrained(grpo_runs.run("full").folder)(prompt).logits
    assert (tuned - before).abs().max() > 0.01


def test_a_run_without_signal_says_so_early_with_the_cause(grpo_runs):
    output = (grpo_runs.layout.root / "output").read_text()
    assert output.count("silent/default: no reward signal in 3 steps") == 1
    assert "one/default: no reward signal" not in output
    assert "raise model.max_new_tokens" in output


def test_tables_and_report(grpo_runs):
    write_report(results := StudyResults.gather(grpo_runs))
    assert ", test_reward " in closing_lines(results)
    tables = load_tables(grpo_runs.layout.root)
    steps = tables["steps"].query("experiment == 'one'")
    assert (
        steps[["reward", "kl", "completion_length", "cut_off", "no_signal"]].notna().all(axis=None)
    )
    assert (steps["completion_length"] * steps["rows"] * 4).round().tolist() == steps[
        "count"
    ].tolist()
    runs = tables["runs"]
    assert runs[["initial_test_reward", "test_reward"]].notna().all(axis=None)
    for column in ("initial_test_accuracy", "test_accuracy_ci_high"):
        assert set(runs[runs[column].isna()]["experiment"]) == {"silent", "late"}
    assert "What is " in grpo_runs.layout.report.read_text()


@pytest.mark.parametrize("name", ["one", "full"])
def test_kl_is_to_the_model_that_the_run_started_from(grpo_runs, name):
    first, *_, last = (step["kl"] for step in steps_of(grpo_runs, name))
    assert first < 1e-9 < 1e-5 < last
