"""One chat in the layouts and files that people have, and the fields beside it."""

import csv
import json

import pyarrow as pa
import pytest
from helpers import in_source_order, messages_in, shard
from pyarrow import parquet

from everyrank.utils.errors import DataError, StudyError

SYSTEM = {"role": "system", "content": "Be brief."}


def function(name, key):
    return {"name": name, "parameters": {"type": "object", "properties": {key: {"type": "number"}}}}


def layouts(name, key):
    """The first is the form that is stored."""
    arguments, bare = {key: 1}, [function(name, key)]
    tools = [{"type": "function", "function": bare[0]}]

    def messages(arguments, text=str):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return [
            {"role": "user", "content": text('Say "é",\nplease')},
            {"role": "assistant", "content": text("Wait."), "tool_calls": [call], "weight": 0},
            {"role": "tool", "content": text("ok")},
            {"role": "assistant", "content": text("é"), "reasoning_content": "Hm."},
        ]

    def parts(text):
        return [{"type": "text", "text": piece} for piece in (text[:1], text[1:])]

    sharegpt = [
        {"from": "Human", "value": 'Say "é",\nplease'},
        {"from": "GPT", "value": "Wait.", "weight": 0},
        {"from": "function_call", "value": json.dumps({"name": name, "arguments": arguments})},
        {"from": "observation", "value": "ok"},
        {"from": "chatgpt", "value": "é", "reasoning_content": "Hm."},
    ]
    plain = messages(arguments)
    unweighted = [{k: v for k, v in m.items() if k != "weight"} for m in plain]
    return {
        "trl": {"messages": [SYSTEM, *plain], "tools": tools},
        "openai": {"messages": [SYSTEM, *messages(json.dumps(arguments))], "tools": tools},
        "parts": {"messages": messages(arguments, parts), "system": "Be brief.", "tools": tools},
        "sharegpt": {"conversations": sharegpt, "system": "Be brief.", "tools": json.dumps(bare)},
        "completion": {
            "prompt": [SYSTEM, *unweighted[:3]],
            "completion": plain[3:],
            "tools": tools,
        },
    }


def save(path, rows, nested=json.dumps):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
        return path
    if path.suffix == ".jsonl" and nested is None:
        path.write_text("\n".join(map(json.dumps, rows)))
        return path
    flat = [{k: v if isinstance(v, str) else nested(v) for k, v in row.items()} for row in rows]
    if path.suffix == ".jsonl":
        return save(path, flat, None)
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="," if nested is json.dumps else ";")
        writer.writeheader()
        writer.writerows(flat)
    return path


@pytest.mark.parametrize("layout", layouts("a", "b"))
def test_every_layout_and_file_gives_one_fingerprint(tmp_path, layout):
    both = layouts("lamp", "level"), layouts("fan", "speed")
    stored = [chats["trl"] for chats in both]
    expected, splits = shard(tmp_path, kind="text", source=save(tmp_path / "a.jsonl", stored, None))
    assert [{key: s[key] for key in stored[0]} for s in in_source_order(splits)] == stored
    for suffix, nested in [
        ("jsonl", None),
        ("jsonl", json.dumps),
        ("parquet", None),
        ("csv", json.dumps),
        ("csv", repr),
    ]:
        source = save(tmp_path / f"b.{suffix}", [chats[layout] for chats in both], nested)
        record, _ = shard(tmp_path, kind="text", source=source)
        assert record["fingerprint"] == expected["fingerprint"], source
        assert not any("not used" in warning for warning in messages_in(record))


def one(tmp_path, *rows, kind="text", **settings):
    record, splits = shard(
        tmp_path, kind=kind, source=save(tmp_path / "a.jsonl", rows, None), **settings
    )
    return record, [{k: v for k, v in s.items() if k != "__key__"} for s in in_source_order(splits)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a", "messages": [SYSTEM]}, "both 'text' and 'messages'.*field: messages"),
        ({"messages": [SYSTEM], "system": "Other."}, "another in its messages"),
        ({"messages": '[{"role": "user", "cont'}, "is not JSON"),
        ({"messages": "[{'role': print(1)}]"}, "is not JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type 'image_url'"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "weight 0.5"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "not JSON",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, row, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        one(tmp_path, row)


def test_unused_fields_keys_and_unknown_roles_are_named_once(tmp_path):
    chat = [{"from": "narrator", "value": "a", "mood": "calm"}, {"from": "gpt", "value": "b"}]
    row = {"conversations": chat, "id": 0, "topic": "x", "note": None}
    said = "\n".join(messages_in(one(tmp_path, row, row, keep="topic")[0]))
    for words in ("records were not used: 'id'.", "messages were not used: 'mood'", "'narrator'"):
        assert said.count(words) == 1


@pytest.mark.parametrize(("kind", "field"), [("text", "text"), ("prompts", "question")])
def test_kept_fields_have_their_json_types(tmp_path, kind, field):
    kept = {"a": 1.5, "b": [1, {"c": None}], "d": True, "e": "007", "f": None, "g": 2**70}
    assert one(tmp_path, {field: "q"} | kept, kind=kind, keep=list(kept))[1] == [
        {field: "q"} | kept
    ]
    with pytest.raises(DataError, match=r"keep: did you mean 'label'"):
        one(tmp_path, {field: "q", "label": 1}, kind=kind, keep=["lable"])
    with pytest.raises(StudyError, match=f"has its own '{field}'"):
        one(tmp_path, {field: "q"}, kind=kind, keep=[field])


def test_prompts_have_answers_all_or_none_and_may_be_chats(tmp_path):
    chat = [SYSTEM, {"role": "user", "content": "q"}]
    assert one(tmp_path, {"prompt": chat}, kind="prompts")[1] == [
        {"question": "q", "messages": chat}
    ]
    with pytest.raises(DataError, match="line 1: has no field 'answer'"):
        one(tmp_path, {"question": "a"}, {"question": "b", "answer": 1}, kind="prompts")


def test_a_csv_file_is_read_by_rows_or_says_why_not(tmp_path):
    (source := tmp_path / "a.csv").write_text('Body\tn\r\n"a,\r\nb"\t007\r\n\r\n  \r\n', "utf-16")
    with pytest.raises(DataError, match="has no column or field 'text', but 'Body', 'n'"):
        shard(tmp_path, kind="text", source=source)
    (sample,) = shard(tmp_path, kind="text", source=source, field="Body", keep="n")[1]["train"]
    assert (sample["text"], sample["n"]) == ("a,\nb", "007")
    source.write_text('text\n"a\nb\n')
    with pytest.raises(DataError, match="line 2: a quote opens"):
        shard(tmp_path, kind="text", source=source, on_bad_file="skip")


def test_a_plain_prompt_and_completion(tmp_path):
    record, samples = one(tmp_path, {"prompt": "The sky is", "completion": " blue."})
    assert samples == [{"text": "The sky is blue.", "loss_from": 10}]
    assert not record["info"]["only_documents"]
