"""GRPO's sampling and its loss, against transformers and TRL."""

import sys

import pytest
import torch
from grpo_lab import END, END_OF_TURN, SAMPLES, needs, rolled_out, task_of
from helpers import ROOT, run
from scipy import stats

from everyrank.tasks.language.accuracy import wilson_interval
from everyrank.tasks.language.merging import merged_copy
from everyrank.tasks.language.scoring import log_probabilities
from everyrank.utils.errors import TrainingError
from everyrank.utils.findings import collecting


def test_completions_stop_at_either_end_token_and_carry_their_own_probabilities(tiny):
    task = task_of(tiny, group_size=16, temperature=0.8)
    model = task.build_model()
    batch = rolled_out(task, model)
    lengths = batch["mask"].sum(1)
    last = batch["tokens"].gather(1, lengths[:, None] - 1)[:, 0]
    assert set(last[batch["ended"]].tolist()) == {END, END_OF_TURN}
    assert set(lengths[~batch["ended"]].tolist()) == {12}
    is_end = (batch["tokens"] == END) | (batch["tokens"] == END_OF_TURN)
    assert torch.equal((is_end & batch["mask"]).sum(1), batch["ended"].long())
    scored = log_probabilities(model, batch, 0.8)
    torch.testing.assert_close(scored[batch["mask"]], batch["sampled"][batch["mask"]])


@pytest.mark.parametrize("length", [1, 12])
def test_sharing_a_prompt_changes_neither_scores_nor_gradients(tiny, length):
    task = task_of(tiny, lora=False, kl=0, max_new_tokens=length)
    model = task.build_model()
    batch = rolled_out(task, model)
    shared, alone = log_probabilities(model, batch, 0.8), []
    for row, tokens in enumerate(batch["tokens"]):
        prompt = batch["prompts"][row // 4][batch["prompt_mask"][row // 4].bool()]
        logits = model(torch.cat([prompt, tokens])[None]).logits[0, len(prompt) - 1 : -1]
        alone.append((logits / 0.8).log_softmax(1)[range(len(tokens)), tokens])
    both, upstream = (shared, torch.stack(alone)), torch.randn_like(shared)
    torch.testing.assert_close(*both)
    gradients = (torch.autograd.grad(scores, list(model.parameters()), upstream) for scores in both)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_scoring_in_parts_changes_neither_scores_nor_gradients(tiny):
    task = task_of(tiny, lora=False, kl=0)
    model = task.build_model()
    batch = rolled_out(task, model)
    both = [log_probabilities(model, batch, 0.8, per_pass) for per_pass in (None, 3)]
    torch.testing.assert_close(*both)
    upstream = torch.randn_like(both[0])
    gradients = (torch.autograd.grad(scores, list(model.parameters()), upstream) for scores in both)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_sampling_depends_on_prompt_and_step_but_not_on_neighbours(tiny):
    task = task_of(tiny)
    model = task.build_model()

    def first_group(samples, step):
        batch = rolled_out(task, model, samples, step)
        return batch["tokens"][:4][batch["mask"][:4]].tolist()

    assert first_group(SAMPLES, 1) == first_group(SAMPLES[:1], 1) != first_group(SAMPLES, 2)


def test_greedy_answers_are_those_of_transformers(tiny):
    task = task_of(tiny, lora=False, kl=0)
    model = task.build_model()
    examples = task.evaluate(model, task.make_batch(SAMPLES, False))["examples"]
    for sample, example in zip(SAMPLES, examples, strict=True):
        prompt = task.make_batch([sample], False)["prompts"]
        theirs = model.generate(prompt, do_sample=False, max_new_tokens=12)[0, prompt.shape[1] :]
        said = [token for token in theirs.tolist() if token != END_OF_TURN]
        assert example["completion"] == task.tokenizer.decode(said, skip_special_tokens=True)


def test_a_model_that_ignores_its_cache_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("everyrank.tasks.language.cache.argument_name", lambda _: "unknown")
    task = task_of(tiny)
    with pytest.raises(TrainingError, match="did not use the cache"):
        rolled_out(task, task.build_model())


@pytest.mark.slow
@needs("kernels")
def test_no_kernel_comes_from_the_hub():
    """In a new process, since transformers looks for a kernel only once."""
    script = """
import kernels, sys
from everyrank.utils.errors import StudyError
from lm_lab import lm_model, lm_task
from transformers.integrations import hub_kernels
kernels.get_kernel = hub_kernels.get_kernel_hub = lambda name, **_: sys.exit(f"fetched {name}")
task = lm_task(lm_model(attention="flash_attention_2"), device="cuda", precision="bf16")
import transformers.models.gpt_neo.modeling_gpt_neo
try:
    task.build_model()
except StudyError as error:
    print(error)
"""
    folder, environment = ROOT / "tests/support", {"USE_HUB_KERNELS": "NO"}
    output = run(sys.executable, "-c", script, cwd=folder, env=environment).stdout
    assert "flash_attention_2 cannot be used" in output


@pytest.mark.slow
@needs("kernels")
def test_kernels_are_blocked_in_libraries_that_a_task_imports_later():
    script = """
import sys, pytest
from everyrank.tasks.language.hub_kernels import block_hub_kernels
block_hub_kernels()
assert not {"kernels", "transformers"} & sys.modules.keys()
from transformers.integrations import hub_kernels
import kernels
for download in (kernels.get_kernel, hub_kernels.get_kernel_hub):
    with pytest.raises(ImportError, match="does not download the kernel a/b"):
        download("a/b")
"""
    run(sys.executable, "-c", script, env={"USE_HUB_KERNELS": "NO", "HF_HUB_OFFLINE": "1"})


def test_a_users_own_module_named_kernels_is_left_alone(tmp_path):
    (tmp_path / "kernels.py").write_text("get_kernel = str.upper")
    script = """
from everyrank.tasks.language.hub_kernels import block_hub_kernels
block_hub_kernels()
import kernels
block_hub_kernels()
assert kernels.get_kernel("rbf") == "RBF"
"""
    run(sys.executable, "-c", script, cwd=tmp_path, env={"USE_HUB_KERNELS": "NO"})


def test_thinking_reaches_the_chat_template(tiny):
    widths = [
        task_of(tiny, thinking=on).make_batch(SAMPLES, False)["prompts"].shape[1]
        for on in (True, False)
    ]
    assert widths[0] + 1 == widths[1]


def test_the_interval_is_wilsons():
    expected = stats.binomtest(7, 80).proportion_ci(method="wilson")
    assert wilson_interval(7 / 80, 80) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("last", "is_flagged"), [(0.19, True), (0.2, False), (0.9, False)])
def test_an_accuracy_below_the_starting_interval_is_flagged(tiny, last, is_flagged):
    first = {"test_accuracy": 0.3, "test_accuracy_ci_low": 0.2, "test_accuracy_ci_high": 0.4}
    with collecting() as found:
        task_of(tiny).review_result([first, {"test_accuracy": 0}, {"test_accuracy": last}])
    assert ["fell from 0.300 to 0.190" in f["message"] for f in found] == [True] * is_flagged


@pytest.mark.slow
@needs("trl")
def test_loss_and_gradients_are_trls(tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    task = task_of(tiny, temperature=0.9)
    model = task.build_model()
    batch = rolled_out(task, model)
    torch.manual_seed(0)
    with torch.no_grad():  # Away from the sampled policy, so that clipping and KL both act.
        for parameter in model.parameters():
            parameter.add_(parameter.requires_grad * 0.02 * torch.randn_like(parameter))
    ratios = (log_probabilities(model, batch, 0.9) - batch["sampled"])[batch["mask"]].exp()
    assert ratios.min() < 0.8 < 1.2 < ratios.max()
    ours = task.loss(model, batch).total / task.count(batch, 3)

    options = {
        "beta": 0.1,
        "temperature": 0.9,
        "num_generations": 4,
        "use_cpu": True,
        "bf16": False,
    }
    config = GRPOConfig(tmp_path, per_device_train_batch_size=12, report_to="none", **options)
    prompts = Dataset.from_dict({"prompt": ["x"] * 12})
    trainer = GRPOTrainer(model, lambda **_: [0], config, prompts, processing_class=task.tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": batch["prompts"].repeat_interleave(4, 0),
        "prompt_mask": batch["prompt_mask"].repeat_interleave(4, 0),
        "completion_ids": batch["tokens"],
        "completion_mask": batch["mask"].long(),
        "advantages": batch["advantages"],
        "old_per_token_logps": batch["sampled"],
        "ref_per_token_logps": batch["reference"],
        "num_items_in_batch": batch["mask"].sum(),
    }
    theirs = trainer._compute_loss(model, inputs)
    trainable = [p for name, p in model.named_parameters() if "default" in name]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, trainable) for loss in (ours, theirs)))


def test_in_bf16_the_sampler_keeps_an_update_that_merging_would_round_away(tiny):
    model, tokens = task_of(tiny).build_model().bfloat16().float().eval(), torch.arange(20)[None]
    adapted = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    torch.nn.init.normal_(adapted.lora_B["default"].weight, std=2e-5)
    # Inputs on which the base layer gives 0 leave the update alone in the output.
    adapted.base_layer.weight.data[:, 1] = -adapted.base_layer.weight.data[:, 0]
    inputs = torch.zeros(1, 32).index_fill(1, torch.tensor([0, 1]), 1)
    sampler = merged_copy(model, torch.bfloat16)
    found = sampler.model.layers[0].mlp.up_proj(inputs.bfloat16()).float()
    assert (found - adapted(inputs)).norm() < 0.02 * adapted(inputs).norm()
    torch.testing.assert_close(
        sampler(tokens).logits.float(), model(tokens).logits, atol=0.1, rtol=0
    )
