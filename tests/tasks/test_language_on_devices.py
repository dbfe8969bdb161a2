"""The paths that a GPU takes: what they compute, on the CPU, and what they cost."""

import json
import sys

import pytest
import torch
from grpo_lab import rolled_out, task_of
from helpers import ROOT, run
from transformers import TopPLogitsWarper

from everyrank.tasks.grpo import task as grpo
from everyrank.tasks.language import device_sampling, sampling
from everyrank.tasks.language.merging import merged_copy
from everyrank.utils.errors import TrainingError


def with_a_trained_adapter(task):
    torch.manual_seed(0)
    model = task.build_model()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("greedy", [False, True])
def test_the_device_sampler_writes_what_the_plain_one_does(tiny, static, greedy):
    task = task_of(tiny)
    model = with_a_trained_adapter(task)
    batch = task.make_batch([{"question": "1+1"}, {"question": "What is 1000 + 2?"}], True)
    uniforms = None if greedy else torch.rand(16, 35, dtype=torch.float64)
    given = (
        batch["prompts"],
        batch["prompt_mask"],
        uniforms,
        sampling.Sampling(35, [1], 0.9, 0.95),
    )
    plain = sampling.complete(model, *given)
    ours = device_sampling.complete(merged_copy(model, torch.float32), *given, static)
    lengths = plain.mask.sum(dim=1)
    assert greedy or lengths.min() < 16 < lengths.max(), "some left the batch, and some went on"
    torch.testing.assert_close(ours[:4], plain[:4], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("top_p", [0, 0.6, 1])
def test_integer_draws_have_the_models_probabilities(top_p):
    logits = torch.tensor([[0.5, -torch.inf, 2.0, 1.0, -1.0]])
    expected = TopPLogitsWarper(top_p)(None, logits).softmax(dim=-1)[0]
    uniform = torch.linspace(0, 1, 2000, dtype=torch.float64)
    counts = device_sampling.draw(logits.expand(2000, -1), uniform, top_p).bincount(minlength=5)
    torch.testing.assert_close(counts / 2000, expected, rtol=0, atol=1e-3)
    assert not counts[expected == 0].any()


def test_the_merged_copy_is_cast_once_and_leaves_the_model_alone(tiny):
    model = with_a_trained_adapter(task_of(tiny))
    tokens = torch.tensor([[3, 4, 5]])
    before, copy = model(tokens).logits, merged_copy(model, torch.bfloat16)
    assert {weight.dtype for weight in copy.parameters()} == {torch.bfloat16}
    assert copy.lm_head.weight is copy.model.embed_tokens.weight
    assert (copy(tokens).logits - before).norm() < 0.05 * before.norm()
    assert torch.equal(model(tokens).logits, before)


def test_a_sampler_that_loses_the_adapter_is_caught_once_that_is_trained(tiny, monkeypatch):
    task = task_of(tiny, sampler="merged")
    model = with_a_trained_adapter(task)
    assert rolled_out(task, model)["count"] > 0
    monkeypatch.setattr(grpo, "merged_copy", lambda *_: task.base_model())
    faulty = task_of(tiny, sampler="merged")
    torch.manual_seed(0)
    assert rolled_out(faulty, faulty.build_model(), step=1)["count"] > 0
    with pytest.raises(TrainingError, match="differs from the model's forward pass"):
        rolled_out(faulty, model, step=2)


@pytest.mark.long
def test_the_work_of_a_loss_and_of_a_sampled_token():
    output = run(sys.executable, ROOT / "tests/support/count_language_work.py", 4).stdout
    found = json.loads(output.splitlines()[-1])
    assert [found[name]["waits"] for name in ("piano", "llama", "gpt2")] == [0, 0, 0]
    assert max(found[name]["error"] for name in ("piano", "llama", "gpt2", "mistral")) < 1e-5
    plain, ours = found["plain"], found["auto"]
    assert ours["operations"] <= plain["operations"] / 2
    assert ours["waits"] <= 1 / 16 < 1 < plain["waits"]
    assert ours["bytes"] == 0 < plain["bytes"]
