"""Prompt files."""

import pytest
from helpers import in_source_order, shard

from everyrank.utils.errors import DataError


@pytest.mark.parametrize(
    "content",
    [
        b'{"q": "caf\xc3\xa9?", "a": 1.50}\n{"q": "b", "a": "2"}',
        '\r\n{"q": "café?", "a": "1.50"}\r\n\r\n{"q": "b", "a": 2, "x": 1}\r\n'.encode("utf-16"),
        '[\n {"q": "café?", "a": 1.50},\n {"q": "b", "a": 2}\n]'.encode("utf-8-sig"),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    (tmp_path / "p.jsonl").write_bytes(content)
    _, splits = shard(
        tmp_path, kind="prompts", source=tmp_path / "p.jsonl", question="q", answer="a"
    )
    found = [(sample["question"], sample["answer"]) for sample in in_source_order(splits)]
    assert found == [("café?", "1.50"), ("b", "2")]


def test_bad_lines_are_named(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"Question": "a", "answer": 1}\n{"question": "cut')
    with pytest.raises(DataError, match=r"(?s)1 could not be read.*line 2: is not JSON"):
        shard(tmp_path, kind="prompts", source=tmp_path / "p.jsonl")


def test_no_held_out_sum_is_trained_on_in_either_order(tmp_path):
    _, splits = shard(tmp_path, kind="prompts", source="sums")
    train, test = ({frozenset(s["question"][8:-1].split(" + ")) for s in splits[n]} for n in splits)
    assert (len(in_source_order(splits)), train & test) == (400, set())
