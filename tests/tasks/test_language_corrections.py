"""Which stored runs and datasets each fix of the language tasks and the text reader outdates."""

import json

import pytest
from helpers import shard

from everyrank.data.sources.text.settings import Text
from everyrank.tasks.grpo.settings import Grpo
from everyrank.tasks.lm.settings import Lm
from everyrank.utils.corrections import Stored, missed

DOCUMENTS = {"settings": {"kind": "text"}, "info": {"only_documents": True}}
CHATS = {"settings": {"kind": "text"}, "info": {"only_documents": False}}
PROMPTS = {"settings": {"kind": "prompts"}, "info": {}}
DENSE = {"config.json": {"model_type": "llama"}}
ADAPTER = {"adapter_config.json": {"target_modules": ["q_proj"]}}
EXPERTS = {"adapter_config.json": {"target_parameters": ["down_proj"]}}


@pytest.mark.parametrize(
    ("kind", "model", "files", "dataset", "expected"),
    [
        (Lm, {}, DENSE, DOCUMENTS, []),
        (Lm, {}, DENSE | {"chat_template.jinja": "{{ messages }}"}, PROMPTS, []),
        (Lm, {}, DENSE, CHATS, ["chat_tokens"]),
        (
            Lm,
            {},
            DENSE | {"tokenizer_config.json": {"bos_token": "<s>"}},
            DOCUMENTS,
            ["special_tokens"],
        ),
        (Lm, {}, DENSE | {"tokenizer_config.json": {"bos_token": "<b>"}}, DOCUMENTS, []),
        (Lm, {}, {"config.json": {"output_router_logits": True}}, DOCUMENTS, ["router_loss"]),
        (Lm, {"lora": {"merge": True}}, ADAPTER, DOCUMENTS, []),
        (Lm, {"lora": {"merge": True, "targets": ["lm_head"]}}, ADAPTER, DOCUMENTS, ["tied_merge"]),
        (Grpo, {}, EXPERTS | {"chat_template.jinja": "strftime_now"}, PROMPTS, ["template_date"]),
        (Grpo, {"sampler": "merged"}, ADAPTER, PROMPTS, []),
        (Grpo, {"sampler": "merged"}, EXPERTS, PROMPTS, ["expert_adapters"]),
    ],
)
def test_only_affected_runs_are_trained_again(tmp_path, kind, model, files, dataset, expected):
    (tmp_path / "a.txt").write_text("<s>a")
    shard(tmp_path, kind="text", source=tmp_path / "a.txt")
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    settings = kind(task="t", dataset="d", model=model).model_dump(mode="json")
    record = {"settings": settings, "weights_sha256": "0", "data": str(tmp_path / "results/data/d")}
    found = missed(kind.corrections, Stored(record, tmp_path, dataset))
    assert [fix.name for fix in found] == expected


@pytest.mark.parametrize(("name", "is_affected"), [("a.txt", False), ("a.jsonl", True)])
def test_only_records_are_sharded_again(tmp_path, name, is_affected):
    (tmp_path / name).write_text('{"text": "a"}')
    record = shard(tmp_path, kind="text", source=tmp_path / name)[0] | {"corrections": []}
    assert bool(missed(Text.corrections, Stored(record, tmp_path, record))) == is_affected
