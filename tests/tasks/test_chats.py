"""Chats to tokens: against TRL under the templates that it ships, and what is refused."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from grpo_lab import needs
from helpers import checks_of, messages_of, sharded_study, steps_of, train_here
from lm_lab import lm_model, lm_task
from tokenizers import processors

from everyrank.tasks.lm.bins import Bins
from everyrank.utils.errors import DataError

END = "<|endoftext|>"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lamp",
            "description": "Switches it.",
            "parameters": {
                "type": "object",
                "properties": {"on": {"type": "boolean", "description": "State."}},
            },
        },
    }
]
CALL = {"type": "function", "function": {"name": "lamp", "arguments": {"on": True}}}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


TALK = [
    said("user", "Yes or no?"),
    said("assistant", "Yes."),
    said("user", "Yes."),
    said("assistant", "Good, é."),
]
USE = [
    said("user", "Light it."),
    said("assistant", "", tool_calls=[CALL]),
    said("tool", 'a "lit" lamp'),
    said("assistant", "Done."),
]
SIMPLE = (
    "{% for m in messages if m.role != 'narrator' %}<|open|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} "
    "{{ c.function.arguments | tojson }}{% endfor %}<|close|>{% endfor %}"
    "{{ '<|open|>assistant:' if add_generation_prompt }}"
)
# The token that ends a turn in each template.
REAL = {
    "qwen2_5": "<|im_end|>",
    "qwen3_instruct_2507": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "phi4": "<|im_end|>",
    "lfm2": "<|im_end|>",
    "mistral": "</s>",
    "deepseekv3": "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
WITH_TOOLS = ("qwen2_5", "qwen3_instruct_2507", "qwen3_coder", "llama3_1", "llama3_2")


def trl_template(name):
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def task_with(template, end="<|close|>", **model):
    task = lm_task(lm_model(**model))
    special = sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>", template or "")))
    task.tokenizer.add_special_tokens({"eos_token": end, "bos_token": "<s>"})
    task.tokenizer.add_tokens(special, special_tokens=True)
    task.tokenizer.chat_template = template
    return task


def scored(task, messages, **fields):
    tokens, mask = task.encoder.encode({"messages": messages} | fields)
    return task.tokenizer.decode(tokens[mask])


@needs("trl")
@pytest.mark.parametrize(
    ("name", "chat"), [*((name, TALK) for name in REAL), *((name, USE) for name in WITH_TOOLS)]
)
def test_tokens_and_mask_are_trls(name, chat):
    """TRL's own copy of each template marks the answers, in some with white space around them."""
    task, tools = task_with(trl_template(name), REAL[name]), TOOLS if chat is USE else None
    tokens, mask = task.encoder.encode({"messages": chat, "tools": tools})
    options = {"tools": tools, "date_string": "26 Jul 2024", "return_dict": True}
    tokenizer = task.tokenizer
    assert (
        tokens.tolist()
        == tokenizer.apply_chat_template(chat, **options)["input_ids"][: len(tokens)]
    )
    theirs = tokenizer.apply_chat_template(
        chat,
        chat_template=trl_template(f"{name}_training"),
        return_assistant_tokens_mask=True,
        **options,
    )
    marked = [t for t, m in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True) if m]
    ours = tokenizer.decode(tokens[mask])
    assert ours.endswith(REAL[name])
    assert "".join(ours.split()) == "".join(tokenizer.decode(marked).split())


@pytest.mark.slow
@needs("trl")
def test_under_every_template_of_trl_a_chat_is_whole_or_refused():
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    names = sorted(path.stem for path in folder.glob("*.jinja") if "training" not in path.stem)
    accepted = 0
    for name in names:
        task = task_with(trl_template(name), END)
        try:
            found = scored(task, [*USE, *TALK[:1], TALK[3]], tools=TOOLS)
        except DataError as error:
            assert re.search("leaves out|refuses it", str(error)), name
            continue
        accepted += 1
        assert re.search(r"(?s)lamp.*on.*[Tt]rue.*Done\..*Good, é", found), name
        assert not re.search("Light|lit|Yes or|Switches", found), name
    assert accepted > len(names) / 2


@needs("trl")
def test_calls_are_given_in_the_form_that_a_template_wants():
    task = task_with(trl_template("deepseek_r1_distill"), REAL["deepseekv3"])
    assert 'lamp\n```json\n{"on": true}\n```' in scored(task, USE)
    task = task_with(SIMPLE.replace(" | tojson", ""))
    assert scored(task, USE) == 'CALL lamp {"on": true}<|close|>Done.<|close|>'


@needs("trl")
def test_reasoning_is_scored_where_the_template_keeps_it_and_results_never():
    thinking = [
        m | {"reasoning_content": "Hm."} if m["role"] == "assistant" else m for m in USE + TALK[:2]
    ]
    found = scored(
        task_with(trl_template("qwen3"), "<|im_end|>", thinking=True), thinking, tools=TOOLS
    )
    assert found == (
        '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call><|im_end|>'
        "Done.<|im_end|><think>\nHm.\n</think>\n\nYes.<|im_end|>"
    )


@needs("trl")
def test_a_call_is_scored_from_its_first_character_where_the_prompt_opens_another_tag():
    found = scored(task_with(trl_template("qwen3"), "<|im_end|>"), USE, tools=TOOLS)
    assert found.startswith("<tool_call>")


def test_a_base_model_is_scored_on_the_token_that_ends_each_turn():
    found = scored(task_with(SIMPLE, END), USE + TALK[:2])
    assert found == f'CALL lamp {{"on": true}}<|close|>Done.<|close|>Yes.<|close|>{END}'


def test_a_message_of_weight_0_is_context():
    chat = [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]
    assert scored(task_with(SIMPLE), chat) == "Good, é.<|close|>"


@pytest.mark.parametrize(
    ("template", "sample", "lost"),
    [
        (SIMPLE, {"messages": USE, "tools": TOOLS}, "the tools"),
        (SIMPLE, {"messages": [said("narrator", "Yes."), *TALK]}, r"message 1 \(narrator\)"),
        (SIMPLE.replace("m.tool_calls or ", ""), {"messages": USE}, "the calls of message 2"),
        (SIMPLE.replace("c.function.arguments | tojson", "''"), {"messages": USE}, "the calls"),
        (None, {"messages": USE}, "the calls of message 2"),
        (SIMPLE.replace("m.content", "m.content[:5]"), {"messages": TALK}, "message 1"),
        (
            SIMPLE,
            {"messages": [TALK[0], said("assistant", "a", thinking="b")]},
            "the reasoning of message 2",
        ),
        (
            SIMPLE.replace("m.content", "m.content.split('</think>')[-1]"),
            {"question": "a", "answer": "<think>b</think>c"},
            "the reasoning of message 2",
        ),
    ],
)
def test_what_a_template_leaves_out_is_named(template, sample, lost):
    with pytest.raises(DataError, match=f"the sample '.*leaves out {lost}"):
        task_with(template).encoder.encode(sample)


def test_a_record_gives_its_template_variables_but_no_template():
    task = task_with("{{ mood }}" + SIMPLE)
    tokens = task.encoder.prompt({"messages": TALK, "chat_template_kwargs": {"mood": "calm"}})
    assert task.tokenizer.decode(tokens).startswith("calm<|open|>")
    with pytest.raises(DataError, match="may not set chat_template"):
        scored(task, TALK, chat_template_kwargs={"chat_template": "{{ 1 }}"})


def test_templates_see_a_fixed_date():
    template = "{{ strftime_now('%Y-%m-%d') }}" + SIMPLE
    for keys, day in (({}, "2024-07-26"), ({"template_date": "2031-01-02"}, "2031-01-02")):
        task = task_with(template, **keys)
        assert task.tokenizer.decode(task.encoder.prompt({"messages": TALK})).startswith(day)


@pytest.mark.parametrize("added", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}" + SIMPLE.replace("<|close|>", "</s>")]
)
def test_special_tokens_appear_once_whoever_brings_them(added, template):
    task = task_with(template, "</s>")
    tokenizer = task.tokenizer
    pairs = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        added, special_tokens=pairs
    )
    assert tokenizer.decode(task.encoder.encode({"text": "<s>a</s>\n"}).tokens) == "<s>a</s>"
    sample = {"question": "<s>q", "answer": "a</s>"}
    whole, prompt = task.encoder.encode(sample).tokens, task.encoder.prompt(sample)
    expected = "<s><|open|>user:q</s><|open|>assistant:" if template else "<s>q\n"
    assert (tokenizer.decode(prompt), tokenizer.decode(whole)) == (expected, f"{expected}a</s>")


def test_a_plain_prompt_and_completion_are_joined_and_the_completion_scored():
    task, sample = task_with(SIMPLE), {"text": "The sky is blue.", "loss_from": 10}
    tokens, mask = task.encoder.encode(sample)
    assert task.tokenizer.decode(tokens[mask]) == " blue.<|close|>"
    assert task.tokenizer.decode(task.encoder.prompt(sample)) == "The sky is"


@pytest.mark.parametrize("seed", range(5))
def test_packing_places_each_sample_once_in_as_many_rows_for_any_order(seed):
    dice = np.random.RandomState(seed)
    lengths, counts = dice.randint(1, 33, 200), set()
    for order in (dice.permutation(200) for _ in range(3)):
        bins = Bins(order, lengths[order], 32)
        rows = [bins[row] for row in range(len(bins))]
        assert sorted(span for row in rows for span in row) == [
            (n, 0, lengths[n]) for n in range(200)
        ]
        assert max(sum(span.stop for span in row) for row in rows) <= 32
        counts.add(len(rows))
    (count,) = counts
    assert count <= 1.15 * lengths.sum() / 32


def test_packed_chats_give_the_steps_of_unpacked_ones(tmp_path):
    rows = [{"messages": [said("user", "?" * n), *TALK[1:]]} for n in range(1, 9)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = {"kind": "text", "source": tmp_path / "train.jsonl", "split": {"test": 0}}
    run = {"task": "lm", "dataset": "d", "epochs": 2, "parity_steps": 0}
    runs = {"alone": run | {"model": lm_model()}, "packed": run | {"model": lm_model(pack=True)}}
    study = sharded_study(tmp_path, {"d": dataset}, runs)
    assert all(checks_of(train_here(study, name))["exactly_once"]["passed"] for name in runs)
    for alone, packed in zip(*(steps_of(study, name) for name in runs), strict=True):
        assert (alone["rows"], packed["rows"]) == (8, 4)
        assert 0 <= packed["padding"] < 0.1
        for column in ("count", "loss", "grad_norm"):
            assert packed[column] == pytest.approx(alone[column], rel=1e-4)


def test_refused_chats_stop_a_run_or_are_left_out_and_counted(tmp_path):
    rows = [{"messages": [said("user", f"Say {n}"), (TALK, USE)[n % 3 == 0][1]]} for n in range(9)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = {"kind": "text", "source": tmp_path / "train.jsonl", "split": {"test": 0}}
    run = {"e": {"task": "lm", "dataset": "d", "model": lm_model(), "parity_steps": 0}}
    with pytest.raises(DataError, match=r"(?s)3 of 9 train.*'Say 0.*number 1.*calls.*on_bad_file"):
        train_here(sharded_study(tmp_path, {"d": dataset}, run))
    result = train_here(sharded_study(tmp_path, {"d": dataset | {"on_bad_file": "skip"}}, run))
    assert messages_of(result, "samples_not_whole")[0].startswith("left out 3 of 9 train samples")
    assert checks_of(result)["exactly_once"]["detail"].startswith("6 of 6 samples")


def test_messages_after_the_last_answer_are_counted(tmp_path):
    turns = [said("user", "Hi"), said("assistant", "Hello"), said("user", "And then?")]
    rows = [{"messages": turns[:length]} for length in (2, 3)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = {"kind": "text", "source": tmp_path / "train.jsonl", "split": {"test": 0}}
    run = {"task": "lm", "dataset": "d", "model": lm_model(), "parity_steps": 0, "steps": 1}
    (warning,) = messages_of(
        train_here(sharded_study(tmp_path, {"d": dataset}, {"e": run})), "samples_not_whole"
    )
    assert warning.startswith("1 of 2 train samples end with messages that no answer follows")
