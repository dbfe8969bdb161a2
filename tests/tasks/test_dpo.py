"""`kind: preferences` and `task: dpo`."""

import json
import math
import re

import pytest
import torch
from grpo_lab import needs
from helpers import killed_after, on_ranks, result_of, shard, sharded_study, steps_of, train_here

from everyrank import load_study
from everyrank.tasks.dpo.settings import Dpo
from everyrank.tasks.dpo.task import DpoTask
from everyrank.tasks.grpo.settings import Grpo
from everyrank.utils.errors import DataError


def said(role, content):
    return {"role": role, "content": content}


ASKED, YES, NO = said("user", "Why?"), said("assistant", "So."), said("assistant", "No.")
AS_CHAT = {"messages": [ASKED], "chosen": [YES], "rejected": [NO]}
AS_TEXT = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}


def pairs_in(folder, *records):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    found = shard(folder, kind="preferences", source=folder / "pairs.jsonl", split={"train": 1})[1]
    return [{k: v for k, v in s.items() if k in {*AS_CHAT, *AS_TEXT}} for s in found["train"]]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (AS_TEXT, AS_TEXT),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, AS_TEXT),
        ({"prompt": [ASKED], "chosen": [YES], "rejected": [NO]}, AS_CHAT),
        ({"chosen": [ASKED, YES], "rejected": [ASKED, NO]}, AS_CHAT),
        ({"prompt": "Why?", "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, AS_CHAT),
        ({"prompt": [ASKED], "chosen": "So.", "rejected": "No."}, AS_CHAT),
        ({"instruction": "Why?", "input": "", "chosen": [YES], "rejected": [NO]}, AS_CHAT),
        (
            {"instruction": "Add.", "input": "1, 2", "chosen": "It is 3", "rejected": "It is 4"},
            {"prompt": "Add.\n\n1, 2", "chosen": "It is 3", "rejected": "It is 4"},
        ),
    ],
)
def test_the_usual_layouts_give_one_sample(tmp_path, record, expected):
    assert pairs_in(tmp_path, record) == [expected]


@pytest.mark.parametrize("form", ["\n\nHuman: Say {}.\n\nAssistant: {}", "Is it {}? {}"])
def test_pairs_stay_together_however_their_answers_begin(tmp_path, form):
    answers = [("Yes.", "No."), ("It is so.", "It is not."), ("Well, yes.", "Well, no.")]
    records = (
        {"chosen": form.format(number, chosen), "rejected": form.format(number, rejected)}
        for number in range(40)
        for chosen, rejected in answers
    )
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    splits = shard(tmp_path, kind="preferences", source=tmp_path / "pairs.jsonl")[1].values()
    asked = [{re.search(r"\d+", pair["prompt"])[0] for pair in split} for split in splits]
    assert sorted(map(len, asked)) == [8, 32]


def test_answers_to_different_prompts_are_refused(tmp_path):
    with pytest.raises(DataError, match="not two answers of the assistant to one prompt"):
        pairs_in(tmp_path, {"chosen": [ASKED, YES], "rejected": [said("user", "How?"), NO]})


@pytest.mark.parametrize("kind", [Dpo, Grpo])
def test_the_default_rate_is_trls(kind):
    def rate(**given):
        return kind.model_validate({"task": "any", "dataset": "d"} | given).optimizer.lr

    assert [rate(), rate(model={"lora": False})] == [1e-5, 1e-6]
    assert rate(model={"lora": False}, optimizer={"lr": 0.5}) == 0.5


def task_of(tiny, **model):
    given = {"task": "dpo", "dataset": "d", "model": {"name": str(tiny)} | model}
    task = DpoTask(Dpo.model_validate(given), {})
    task.run_state.first_model = task.build_model
    return task


SUMS = [("What is 1 + 2?", "3", "41"), ("What is 100 + 2?", "102", "7"), ("2 + 2?", "4", "5")]


def test_a_pair_that_is_too_long_is_refused(tiny):
    sample = dict(zip(AS_TEXT, SUMS[1], strict=True))
    with pytest.raises(DataError, match=r"What is 100.*has 20 tokens.*model\.truncate"):
        task_of(tiny, max_seq_len=18).encode(sample)
    assert len(task_of(tiny, max_seq_len=18, truncate=True).encode(sample)[1]) == 2
    prompt, *answers = task_of(tiny).encode(sample)
    assert task_of(tiny, max_seq_len=8, truncate=True).encode(sample) == [prompt[-4:], *answers]


@pytest.mark.slow
@needs("trl")
@pytest.mark.parametrize(("lora", "as_chat"), [(True, False), (False, True)])
def test_loss_and_gradients_are_trls(tiny, tmp_path, lora, as_chat):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    task, roles = task_of(tiny, lora=lora, beta=0.3), ("user", "assistant", "assistant")
    if as_chat:
        task.tokenizer.chat_template = (
            "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' else '<end>' }}"
            "{% endfor %}"
        )
    rows = [[[said(*m)] for m in zip(roles, s, strict=True)] if as_chat else s for s in SUMS]
    model, config = task.build_model(), DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False)
    config.gradient_checkpointing = config.activation_checkpointing = False
    pairs = Dataset.from_list([dict(zip(AS_TEXT, row, strict=True)) for row in rows])
    reference = None if lora else task.build_model()
    trainer = DPOTrainer(
        model, reference, config, train_dataset=pairs, processing_class=task.tokenizer
    )
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    samples = [dict(zip(AS_CHAT if as_chat else AS_TEXT, row, strict=True)) for row in rows]
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in trainable:
            weight += 0.05 * torch.randn_like(weight)
        batch = task.roll_out(model, task.make_batch(samples, True), 1)
    ours = task.loss(model, batch).total / len(samples)
    theirs = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    assert abs(ours - math.log(2)) > 0.001
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, trainable) for loss in (ours, theirs)))


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny):
    sizes = {"steps": 4, "global_batch": 4, "micro_batch": 1, "max_test_samples": 4}
    sizes |= {"checkpoint_every": 2, "optimizer": {"lr": 1e-2}, "parity_steps": 1}
    model = {"name": str(tiny), "lora": True, "max_new_tokens": 0}
    experiments = {"sft": sizes | {"task": "lm", "dataset": "sums", "model": model}}
    dpo = sizes | {"task": "dpo", "dataset": "pairs", "init_from": "sft"}
    for name, lora in (("lora", True), ("full", False)):
        for end in ("", "_killed", "_ranks", "_sharded"):
            experiments[name + end] = dpo | {"model": {"lora": lora}}
        experiments[f"{name}_sharded"] |= {"shard_weights": True}
    datasets = {"sums": {"kind": "prompts", "source": "sums"}}
    datasets["pairs"] = {"kind": "preferences", "source": "sum-preferences"}
    study = sharded_study(tmp_path_factory.mktemp("dpo"), datasets, experiments)
    train_here(study, "sft")
    return load_study(*study.files)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_the_reference_is_the_tuned_model_also_after_a_kill(lab, name):
    result = train_here(lab, name)
    assert steps_of(lab, name)[0]["loss"] == pytest.approx(math.log(2))
    assert steps_of(lab, name)[-1]["margin"] != 0
    assert result["metrics"]["baseline_accuracy"] == 0.5
    assert all(check["passed"] for check in result["checks"])
    with killed_after(2):
        train_here(lab, f"{name}_killed")
    assert train_here(lab, f"{name}_killed")["weights_sha256"] == result["weights_sha256"]


@pytest.mark.slow
def test_neither_ranks_nor_shards_change_a_bit(lab):
    on_ranks(2, lab, *(names := ["lora_ranks", "lora_sharded", "full_ranks", "full_sharded"]))
    for name in names:
        one = train_here(lab, name.partition("_")[0])
        assert result_of(lab, name)["weights_sha256"] == one["weights_sha256"], name
