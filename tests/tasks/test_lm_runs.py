"""Whole `lm` runs, and one language run that starts from another."""

import json
import math
import shutil

import pytest
import torch
from grpo_lab import experiment as grpo_experiment
from helpers import (
    checks_of,
    killed_after,
    on_ranks,
    result_of,
    sharded_study,
    train_here,
    write_study,
)
from lm_lab import lm_model, lm_task
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from everyrank import ShardDataset, load_study
from everyrank.cli import main
from everyrank.utils.errors import StudyError

PROMPT = torch.tensor([[3, 4, 5, 9]])
SUMS = {"sums": {"kind": "prompts", "source": "sums"}}
SMALL = {"task": "lm", "global_batch": 4, "micro_batch": 1, "parity_steps": 1}
ON_TEXT = SMALL | {"dataset": "notes", "model": lm_model("gpt2", max_seq_len=32)}
ON_TEXT |= {"epochs": 2, "checkpoint_every": 2, "optimizer": {"lr": 1e-2}}
ON_SUMS = SMALL | {"dataset": "sums", "steps": 2, "max_test_samples": 3, "optimizer": {"lr": 1e-2}}
# So low that the weights stay those of the earlier run.
STILL = {"optimizer": {"lr": 1e-9}, "steps": 1, "epochs": None, "max_test_samples": 1}
STILL |= {"parity_steps": 0, "check_repeatable": False}
MIXES = [("full", "full"), ("full", "lora"), ("lora", "full"), ("lora", "lora")]


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("lm")
    (folder / "notes").mkdir()
    for number in range(10):
        (folder / f"notes/{number}.txt").write_text("one hash, " * (1 + number))
    named = {"name": str(tiny), "max_new_tokens": 4}
    experiments = dict.fromkeys(("text", "killed", "text_on_two"), ON_TEXT)
    experiments["full"] = experiments["full_on_two"] = ON_SUMS | {"model": named}
    for name in ("text", "full"):
        experiments[f"{name}_in_shards"] = experiments[name] | {"shard_weights": True}
    experiments["lora"] = ON_SUMS | {"model": named | {"lora": True}}
    experiments["sharded"] = ON_SUMS | {"model": named | {"max_new_tokens": 30}, "strategy": "fsdp"}
    # The references of its batches have one or two digits, so some get more room than others.
    uneven = {"model": named | {"max_new_tokens": 1}, "shard_weights": True, "max_test_samples": 20}
    experiments["uneven"] = ON_SUMS | uneven | {"stall_timeout": 30}
    mixed = {
        "dataset": {"notes": 1, "sums": 1},
        "model": lm_model(max_seq_len=48, max_new_tokens=2),
    }
    experiments["mixed"] = experiments["mixed_on_two"] = ON_SUMS | mixed
    for first, second in MIXES:
        grpo = grpo_experiment(tiny, {"lora": second == "lora", "kl": 0}, init_from=first)
        del grpo["model"]["name"]
        experiments[f"{first}_{second}"] = grpo | STILL
    for form in ("full", "lora"):
        third = {"init_from": "full_lora", "model": named | {"lora": form == "lora"}}
        experiments[f"third_{form}"] = ON_SUMS | STILL | third
    notes = {"notes": {"kind": "text", "source": folder / "notes"}}
    return sharded_study(folder, SUMS | notes, experiments)


def trained(lab, name):
    if earlier := lab.starting_run(lab.run(name)):
        trained(lab, earlier.experiment)
    train_here(lab, name)
    return lab.run(name).folder


def opened(folder):
    """As a user would, with nothing but the folder."""
    is_adapter = (folder / "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(
        folder
    )


def test_a_run_on_text_counts_each_token_and_learns(lab):
    folder = trained(lab, "text")
    result, split = result_of(lab, "text"), ShardDataset(lab.layout.data("notes") / "train")
    tokens = sum(len(sample["text"]) + 1 for sample in split)
    assert all(check["passed"] for check in result["checks"])
    assert checks_of(result)["exactly_once"]["detail"].startswith(f"{2 * tokens} of {2 * tokens} t")
    metrics = result["metrics"]
    assert metrics["test_perplexity"] == math.exp(metrics["test_loss"])
    assert metrics["test_loss"] < metrics["initial_test_loss"] - 0.5
    model = opened(folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert len(AutoTokenizer.from_pretrained(folder)("né")["input_ids"]) == 3


def test_a_kill_changes_no_bit(lab):
    trained(lab, "text")
    with killed_after(2):
        train_here(lab, "killed")
    result = train_here(lab, "killed")
    assert result["resumed_from_step"] == 2
    assert result["weights_sha256"] == result_of(lab, "text")["weights_sha256"]


@pytest.mark.slow
def test_two_ranks_change_no_bit_and_sharded_ones_answer_in_step(lab):
    others = ("text_on_two", "full_on_two", "text_in_shards", "full_in_shards")
    on_ranks(2, lab, *others, "sharded", "uneven", "mixed_on_two")
    for name in others:
        one, two = train_here(lab, name.partition("_")[0]), result_of(lab, name)
        assert (one["weights_sha256"], two["world_size"]) == (two["weights_sha256"], 2)
        assert one["evaluations"] == two["evaluations"]
    assert len(result_of(lab, "sharded")["evaluations"][-1]["test_examples"]) == 3
    assert result_of(lab, "uneven")["metrics"]["test_samples"] == 20
    assert (
        result_of(lab, "mixed_on_two")["weights_sha256"]
        == train_here(lab, "mixed")["weights_sha256"]
    )


def test_a_mixture_packs_its_documents_and_keeps_its_prompts_whole(lab):
    result = train_here(lab, "mixed")
    assert all(check["passed"] for check in result["checks"])
    rows = {pool["dataset"]: pool["rows"] for pool in result["mixture"]}
    used = {name: own["used"] for name, own in result["ledger"][0]["datasets"].items()}
    assert rows == {"notes": 4, "sums": 4}
    assert used["notes"] > 3 * 48
    assert 4 * 14 < used["sums"] < 4 * 24
    assert {"test_notes_loss", "test_sums_accuracy"} <= result["metrics"].keys()
    assert "test_notes_accuracy" not in result["metrics"]


def test_such_a_run_scores_new_documents_whole(lab, tmp_path, capsys):
    folder = str(trained(lab, "mixed"))
    (tmp_path / "a.txt").write_text("one hash, " * 30)
    main(["evaluate", folder, str(tmp_path)])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["count"] == 300
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant")]
    (tmp_path / "b.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 9)
    with pytest.raises(SystemExit):
        main(["evaluate", folder, str(tmp_path)])
    assert "has 301 tokens, and a row has 48" in capsys.readouterr().err


def test_a_run_on_prompts_reports_accuracy_before_and_after(lab):
    metrics = train_here(lab, "full")["metrics"]
    assert metrics["initial_test_accuracy"] == metrics["test_accuracy"] == 0
    assert metrics["test_accuracy_ci_high"] == pytest.approx(0.5615, abs=1e-4)  # Of 3 prompts.


@pytest.mark.parametrize("name", [*map("_".join, MIXES), "third_full", "third_lora"])
def test_every_mix_of_whole_weights_and_adapters_continues_the_earlier_model(lab, tiny, name):
    folder = trained(lab, name)
    earlier = lab.starting_run(lab.run(name)).folder
    base, before, after = (opened(path)(PROMPT).logits for path in (tiny, earlier, folder))
    assert (before - base).abs().max() > 0.05
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4)
    metrics = result_of(lab, name)["metrics"]
    assert (metrics["trainable_parameters"] == metrics["parameters"]) == name.endswith("full")
    assert result_of(lab, name)["revisions"] == {}


def starting_from(folder, model, **settings):
    task = lm_task(model, init_from=folder, **settings)
    task.starting_weights = folder / "model.safetensors"
    return task


def test_a_start_that_would_be_another_model_is_refused(lab, tiny, tmp_path):
    twin = {"name": str(shutil.copytree(tiny, tmp_path / "twin")), "lora": True}
    adapter = trained(lab, "lora")
    with pytest.raises(StudyError, match=r"was trained with model\.name: .*Remove model\.name"):
        starting_from(adapter, twin).build_model()
    assert starting_from(adapter, twin, init_partial=True).start.base == twin["name"]
    with pytest.raises(StudyError, match=r"set model\.lora: \{rank: 16, alpha: 32\}"):
        starting_from(adapter, {"lora": {"alpha": 8}}).build_model()
    with pytest.raises(StudyError, match="whose weights are gone"):
        lm_task(twin, init_from=adapter).build_model()


def test_an_adapter_finds_the_run_below_it_after_a_move_and_notices_a_change(lab, tmp_path):
    trained(lab, "full_lora")
    for name in ("full", "full_lora"):
        shutil.copytree(lab.run(name).folder, tmp_path / "runs" / name / "default")
    adapter, base = (tmp_path / "runs" / name / "default" for name in ("full_lora", "full"))
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tmp_path / "gone/runs/full/default")
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    assert starting_from(adapter, {}).start.base == str(base)
    (base / "model.safetensors").write_bytes(b"trained again")
    with pytest.raises(StudyError, match="are gone or have changed"):
        starting_from(adapter, {}).build_model()


def starts(folder, first, second):
    lm = {"task": "lm", "dataset": "sums", "model": lm_model()}
    study = load_study(write_study(folder, SUMS, {"pre": lm | first, "tune": lm | second}))
    return {run.name: study.starting_run(run).name for run in study.runs_of("tune")}


def test_stages_pair_up_by_seed_or_name_one_run(tmp_path):
    seeds = {"sweep": {"seed": [1, 2]}}
    wider = {"init_from": "pre", "sweep": {"seed": [2, 1], "steps": [5]}}
    paired = {"seed-1__steps-5": "seed-1", "seed-2__steps-5": "seed-2"}
    assert starts(tmp_path, seeds, wider) == paired
    named = starts(tmp_path, seeds, seeds | {"init_from": "pre/seed-2"})
    assert named == {"seed-1": "seed-2", "seed-2": "seed-2"}
    assert set(starts(tmp_path, {}, wider).values()) == {"default"}


@pytest.mark.parametrize(
    ("swept", "second", "cause"),
    [
        ({}, {"init_from": "pre"}, "is a sweep.*pre/seed-1, pre/seed-2"),
        ({}, {"init_from": "pre/seed-3"}, "pre has no run 'seed-3'"),
        ({}, {"init_from": "pre", "sweep": {"seed": [1, 3]}}, "no run with seed 3"),
        ({"steps": [1, 2]}, {"init_from": "pre", "sweep": {"seed": [1]}}, "several runs with"),
    ],
)
def test_a_start_that_names_no_single_run_is_refused(tmp_path, swept, second, cause):
    with pytest.raises(StudyError, match=cause):
        starts(tmp_path, {"sweep": {"seed": [1, 2]} | swept}, second)
