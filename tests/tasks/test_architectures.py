"""Tiny random models of many families, through `lm` and `grpo`, against transformers."""

import json

import pytest
import torch
from grpo_lab import rolled_out, task_of
from helpers import checks_of, killed_after, on_ranks, result_of, sharded_study, train_here
from lm_lab import lm_model, lm_task
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from everyrank import ShardDataset, load_model
from everyrank.strategies.slices.collectives import Slicing
from everyrank.strategies.slices.layers import slice_model
from everyrank.tasks.language import export
from everyrank.tasks.language.models import without_router_logits
from everyrank.tasks.language.scoring import log_probabilities
from everyrank.tasks.language.tensor_parallel import plan_of
from everyrank.tasks.lm.scratch import byte_tokenizer, keys_from
from everyrank.train.loading import _load_weights
from everyrank.utils.errors import StudyError, TrainingError

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = SIZES | {"num_attention_heads": 2}
GATED = HEADS | {"intermediate_size": 24, "num_key_value_heads": 1}
WIDE = GATED | {"head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
FAMILIES = {
    "llama": GATED | {"tie_word_embeddings": True},
    "mistral": GATED | {"sliding_window": 4},
    "qwen2": GATED,
    "gemma2": WIDE | {"sliding_window": 4},
    "gemma3_text": WIDE,
    "phi3": GATED,
    "olmo2": GATED,
    "gpt2": HEADS,
    "gpt_neox": HEADS | {"intermediate_size": 24},
    "gpt_neo": HEADS | {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "mixtral": GATED | EXPERTS | {"output_router_logits": True},
    "qwen3_moe": WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "llama4_text": WIDE | EXPERTS | {"intermediate_size_mlp": 24},
    "lfm2": GATED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": WIDE
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "granitemoehybrid": GATED
    | EXPERTS
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 24},
    "falcon_h1": WIDE | MAMBA | {"mamba_d_ssm": 32},
    "mamba": SIZES | {"state_size": 4},
}
QUICK = ("mixtral",)
TOKENS = torch.tensor([[5, 80, 33, 70, 64, 9]])
QUESTIONS = [
    {"__key__": str(n), "question": text, "answer": "1"} for n, text in enumerate(("a?", "Why so?"))
]
SUMS = {"sums": {"kind": "prompts", "source": "sums"}}
RUN = {"task": "lm", "dataset": "notes", "global_batch": 2, "micro_batch": 1, "steps": 2}
RUN |= {"optimizer": {"lr": 0.02}, "parity_steps": 0, "check_repeatable": False}


def saved_model(folder, family, **changes):
    tokenizer = byte_tokenizer()
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES[family] | keys_from(tokenizer) | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def study_on(folder, base, **lora):
    notes = folder / "notes.jsonl"
    notes.write_text("".join(json.dumps({"text": f"note {n}" * n}) + "\n" for n in range(1, 6)))
    model = {"name": str(base), "max_seq_len": 48}
    experiments = dict.fromkeys(("whole", "killed"), RUN | {"model": model, "checkpoint_every": 1})
    experiments["lora"] = RUN | {"model": model | {"lora": {"merge": True, "rank": 2} | lora}}
    experiments["after"] = RUN | {"init_from": "lora", "steps": 1, "model": {"max_seq_len": 48}}
    return sharded_study(folder, {"notes": {"kind": "text", "source": notes}}, experiments)


def logits(model):
    return model.eval()(TOKENS).logits


def transformers_loss(folder, study):
    model, total, count = AutoModelForCausalLM.from_pretrained(folder), 0, 0
    for sample in ShardDataset(study.layout.data("notes") / "test"):
        tokens = torch.tensor([byte_tokenizer()(sample["text"] + "<|endoftext|>")["input_ids"]])
        losses = -model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])
        total, count = total + losses.sum().item(), count + len(losses)
    return total / count


def assert_samples_as_transformers(base):
    task = task_of(base, rewards={"length": 1}, max_new_tokens=5, group_size=2, sampler="merged")
    model = task.build_model().eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    answers = task.predict(model, task.make_batch(QUESTIONS, False))
    for sample, row in zip(QUESTIONS, answers, strict=True):
        prompt = task.make_batch([sample], False)["prompts"]
        theirs = model.generate(
            prompt, do_sample=False, max_new_tokens=5, **without_router_logits(model)
        )
        said = theirs[0, prompt.shape[1] :]
        assert row["prediction"] == task.tokenizer.decode(said, skip_special_tokens=True)
    batch, alone = rolled_out(task, model, QUESTIONS), []
    for row, tokens in enumerate(batch["tokens"]):
        prompt = batch["prompts"][row // 2][batch["prompt_mask"][row // 2].bool()]
        found = model(torch.cat([prompt, tokens])[None]).logits[0, len(prompt) - 1 : -1]
        alone.append(found.log_softmax(1)[range(len(tokens)), tokens])
    mask, near = batch["mask"], {"rtol": 1e-3, "atol": 1e-3}
    both = log_probabilities(model, batch, 1.0)[mask], torch.stack(alone)[mask]
    torch.testing.assert_close(batch["sampled"][mask], both[1], **near)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = (torch.autograd.grad(scores.sum(), trained) for scores in both)
    torch.testing.assert_close(*gradients, **near)


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_training_resuming_export_merging_and_sampling(tmp_path, family):
    base = saved_model(tmp_path / "base", family)
    study = study_on(tmp_path, base)
    whole = train_here(study, "whole")
    for key, folder in (("initial_test_loss", base), ("test_loss", study.run("whole").folder)):
        assert whole["metrics"][key] == pytest.approx(transformers_loss(folder, study), rel=1e-4)
    assert whole["metrics"]["test_loss"] != whole["metrics"]["initial_test_loss"]
    with killed_after(1):
        train_here(study, "killed")
    resumed = train_here(study, "killed")
    assert (resumed["resumed_from_step"], resumed["weights_sha256"]) == (1, whole["weights_sha256"])

    trained, folder = train_here(study, "lora")["metrics"], study.run("lora").folder
    assert trained["test_loss"] != trained["initial_test_loss"]
    assert trained["test_loss"] == pytest.approx(transformers_loss(folder / "merged", study), 1e-4)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    torch.testing.assert_close(logits(adapted), logits(load_model(folder)))
    assert_samples_as_transformers(base)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "phi3", "olmo2", "qwen3_moe"])
def test_a_sliced_model_passes_parity(tmp_path, family):
    base = saved_model(tmp_path / "base", family, num_key_value_heads=2)
    run = RUN | {"dataset": "sums", "tensor_slices": 2, "parity_steps": 1, "steps": 1}
    run |= {"max_test_samples": 1, "model": {"name": str(base), "max_new_tokens": 2}}
    parity = checks_of(train_here(sharded_study(tmp_path, SUMS, {"e": run})))["parity"]
    assert (parity["applies"], parity["passed"]) == (True, True)


@pytest.mark.slow
def test_tensor_parallel_ranks_give_the_hash_of_one(tmp_path, tiny):
    base = saved_model(tmp_path / "base", "qwen2", num_key_value_heads=2, tie_word_embeddings=True)
    run = RUN | {"dataset": "sums", "tensor_slices": 2, "max_test_samples": 2, "test_batch": 2}
    models = {"whole": {"name": str(base)}, "lora": {"name": str(tiny), "lora": True}}
    one = {name: run | {"model": model | {"max_new_tokens": 4}} for name, model in models.items()}
    two = {f"{name}_2": run | {"tensor_parallel": 2} for name, run in one.items()}
    others = {
        f"{name}_{strategy}": run | {"strategy": strategy, "tensor_slices": None, "parity_steps": 2}
        for name, run in two.items()
        for strategy in ("ddp", "fsdp")
    }
    study = sharded_study(tmp_path, SUMS, one | two | others)
    on_ranks(2, study, *two, *others)
    for name in others:
        assert checks_of(result_of(study, name))["parity"]["passed"], name
    for name in one:
        alone, split = train_here(study, name), result_of(study, f"{name}_2")
        assert (alone["weights_sha256"], 2) == (split["weights_sha256"], split["world_size"])
        assert alone["evaluations"] == split["evaluations"]


@pytest.mark.parametrize("family", ["minicpm5_moe", "granite_swa"])
def test_a_plan_for_a_part_of_the_layers_changes_no_logit(family):
    sizes = GATED | EXPERTS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    config = AutoConfig.for_model(family, **sizes | keys_from(byte_tokenizer()))
    model = AutoModelForCausalLM.from_config(config)
    expected = logits(model)
    assert slice_model(model, plan_of(config, 2), Slicing(2, None), None)
    torch.testing.assert_close(logits(model), expected)


def test_a_plan_that_splits_no_block_whole_is_refused():
    with pytest.raises(StudyError, match="no tensor-parallel plan for doge"):
        plan_of(AutoConfig.for_model("doge"), 2)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gpt2", "no tensor-parallel plan"),
        ("llama", "'num_key_value_heads': 1.*give 1 tensor_slices"),
    ],
)
def test_check_refuses_a_model_that_cannot_be_sliced(kind, cause):
    with pytest.raises(StudyError, match=cause):
        lm_task(lm_model(kind), tensor_parallel=2).settings.check()


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_weight_merges_into_the_same_model(tmp_path, target):
    study = study_on(tmp_path, saved_model(tmp_path / "base", "llama"), targets=["q_proj", target])
    ended, after = train_here(study, "lora")["metrics"]["test_loss"], train_here(study, "after")
    assert after["metrics"]["initial_test_loss"] == pytest.approx(ended, rel=1e-5)
    assert after["metrics"]["trainable_parameters"] == after["metrics"]["parameters"]
    assert transformers_loss(study.run("lora").folder / "merged", study) == pytest.approx(ended)
    assert transformers_loss(study.run("after").folder, study) == pytest.approx(
        after["metrics"]["test_loss"]
    )
    model = load_model(study.run("after").folder)
    as_released = {n: w.clone() for n, w in model.state_dict().items() if n != "lm_head.weight"}
    save_file(as_released, path := tmp_path / "tied.safetensors")
    _load_weights(lm_task({"name": str(tmp_path / "base")}), model, path)
    assert model.lm_head.weight.equal(as_released["model.embed_tokens.weight"])


def test_a_wrong_merge_or_export_is_caught(tmp_path, monkeypatch):
    base = saved_model(tmp_path / "base", "llama")
    monkeypatch.setattr(export, "_untie_adapted_weights", lambda _: None)
    with pytest.raises(TrainingError, match="merged in is not the model that was trained"):
        train_here(study_on(tmp_path, base, targets=["lm_head"]), "lora")

    def save_without_a_layer(weights, path, **options):
        save_file({n: w for n, w in weights.items() if "layers.1" not in n}, path, **options)

    monkeypatch.setattr("everyrank.tasks.base.save_file", save_without_a_layer)
    (tmp_path / "out").mkdir()
    with pytest.raises(TrainingError, match="as transformers loads it, is not the model"):
        lm_task({"name": str(base)}).export(load_file(base / "model.safetensors"), tmp_path / "out")
