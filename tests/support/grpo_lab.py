"""A tiny random Qwen3, and a study of GRPO runs on it, which several test files look at."""

import io
from contextlib import redirect_stdout
from importlib.util import find_spec

import pytest
import torch
from helpers import (
    DIGITS_REWARD,
    checks_of,
    on_ranks,
    result_of,
    sharded_study,
    steps_of,
    train_here,
)
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from everyrank.tasks.grpo.settings import Grpo
from everyrank.tasks.grpo.task import GrpoTask

LATE_REWARD = """
def late(question, completion, answer):
    return len(completion) if int(answer) % 3 == 1 else 0.1
"""
END, END_OF_TURN = 1, 2
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ '=' if enable_thinking else '= ' }}"
)


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model that ends with either of two tokens, of which its tokenizer knows only one."""
    folder = tmp_path_factory.mktemp("tiny")
    letters = ["<unk>", "<end>", "<turn>", *"0123456789Whatis +?="]
    inner = Tokenizer(models.BPE({t: n for n, t in enumerate(letters)}, [], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<unk>"
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = Qwen3Config(vocab_size=len(letters), initializer_range=0.1, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [END, END_OF_TURN]
    model.save_pretrained(folder)
    (folder / "reward.py").write_text(DIGITS_REWARD + LATE_REWARD)
    return folder


def experiment(tiny, model=(), **settings):
    rewards = {f"{tiny}/reward.py:digits": 1, "accuracy": 1}
    own = {"name": str(tiny), "group_size": 4, "max_new_tokens": 12, "kl": 0.1, "rewards": rewards}
    sizes = {"global_batch": 5, "micro_batch": 2, "max_samples": 11, "max_test_samples": 5}
    base = {"task": "grpo", "dataset": "sums", "epochs": 2, "optimizer": {"lr": 3e-3}}
    return base | sizes | {"model": own | dict(model)} | settings


def task_of(tiny, **model):
    return GrpoTask(Grpo.model_validate(experiment(tiny, model)), {})


def study_of(folder, experiments):
    return sharded_study(folder, {"sums": {"kind": "prompts", "source": "sums"}}, experiments)


def weights_of(study, name):
    return load_file(study.run(name).folder / "model.safetensors")


@pytest.fixture(scope="session")
def grpo_runs(tmp_path_factory, tiny):
    alone = {
        "one": experiment(tiny, {"lora": {"merge": True}}),
        "silent": experiment(tiny, {"rewards": {"format": 1}, "max_new_tokens": 1, "kl": 0}),
        "late": experiment(
            tiny, {"rewards": {f"{tiny}/reward.py:late": 1}}, parity_steps=1, global_batch=1
        ),
        "full": experiment(tiny, {"lora": False}),
    }
    shared = {name: experiment(tiny, strategy=name) for name in ("exact", "ddp", "fsdp")}
    shared["in_parts"] = experiment(tiny, {"completions_per_pass": 3}, strategy="fsdp")
    shared["sharded"] = experiment(tiny, shard_weights=True)
    shared["full_sharded"] = alone["full"] | {"shard_weights": True}
    study = study_of(tmp_path_factory.mktemp("grpo"), alone | shared)
    with redirect_stdout(io.StringIO()) as output:
        for name in alone:
            train_here(study, name)
    (study.layout.root / "output").write_text(output.getvalue())
    on_ranks(2, study, *shared)
    return study


SAMPLES = [
    {"__key__": str(n), "question": f"What is {a} + 2?", "answer": str(a + 2)}
    for n, a in enumerate((1, 1000, 15))
]


def rolled_out(task, model, samples=SAMPLES, step=1):
    with torch.no_grad():
        return task.roll_out(model, task.make_batch(samples, True), step)


def assert_follows(study, name, reference_study, reference):
    checks = checks_of(result_of(study, name))
    checks.pop("cross_check", None)
    assert [check["passed"] for check in checks.values()] == [True] * 4, checks
    found, expected = (
        [{key: value for key, value in step.items() if key != "fingerprint"} for step in steps]
        for steps in (steps_of(study, name), steps_of(reference_study, reference))
    )
    assert found == [pytest.approx(step, rel=2e-3, abs=1e-5) for step in expected]
    expected_weights = weights_of(reference_study, reference)
    torch.testing.assert_close(weights_of(study, name), expected_weights, rtol=0, atol=5e-4)
