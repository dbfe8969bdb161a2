"""Prompt files, the answer parser and rewards."""

from fractions import Fraction

import pytest
from helpers import (
    DIGITS_REWARD,
    SHARED,
    in_source_order,
    needs_shared,
    shard,
)

from everyrank.errors import DataError, TrainingError
from everyrank.tasks.grpo.rewards import Rewards, accuracy, final_number
from everyrank.tasks.grpo.settings import GrpoModel


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("So 1,250", 1250),
        ("It costs $1,250.00.", 1250),
        (r"\boxed{1{,}250} after 3 tries", 1250),
        (r"\boxed{\frac{1}{2}}", Fraction(1, 2)),
        (r"\boxed{-\$5}", -5),
        ("The change is -7", -7),
        ("10-7", 7),
        ("#### 17\nI checked it 2 times.", 17),
        ("#### Step 1\n#### 0", 0),
        ("1,2,3", 3),
        ("<think>maybe 4</think>no idea", None),
    ],
)
def test_the_answer_parser(text, value):
    assert final_number(text) == value


@needs_shared
def test_all_gsm8k_references_get_full_marks_and_their_neighbours_none(tmp_path):
    record, splits = shard(tmp_path, kind="prompts", source=SHARED / "gsm8k")
    assert record["splits"] == {"train": 7473, "test": 1319}
    for sample in in_source_order(splits):
        number = int(sample["answer"].split("####")[1].replace(",", ""))
        assert accuracy(sample["answer"], str(number)) == 1
        assert accuracy(f"It is {number:,}.", sample["answer"]) == 1
        assert accuracy(f"It is {number + 1}.", sample["answer"]) == 0


def test_rewards_are_weighted_and_a_users_is_checked(tmp_path):
    (tmp_path / "r.py").write_text(DIGITS_REWARD + "def none(*_):\n    pass\n")
    weights = {"accuracy": 2, "format": 0.5, "length": 1, f"{tmp_path}/r.py:digits": 10}
    rewards = Rewards(GrpoModel(rewards=weights, max_new_tokens=8))
    assert rewards.total("q", "#### 17", "17", 2) == 2 + 0.5 - 0.25 + 20
    assert rewards.total("q", "It is Paris.", "paris", 0) == 2
    with pytest.raises(TrainingError, match="returned None"):
        Rewards(GrpoModel(rewards={f"{tmp_path}/r.py:none": 1})).total("q", "c", "a", 1)


@pytest.mark.parametrize(
    "content",
    [
        b'{"q": "caf\xc3\xa9?", "a": 1.50}\n{"q": "b", "a": "2"}',
        '\r\n{"q": "café?", "a": "1.50"}\r\n\r\n{"q": "b", "a": 2, "x": 1}\r\n'.encode("utf-16"),
        '[\n {"q": "café?", "a": 1.50},\n {"q": "b", "a": 2}\n]'.encode("cp1252"),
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
    with pytest.raises(
        DataError, match=r"(?s)line 1: .*did you mean 'Question'.*line 2: is not JSON"
    ):
        shard(tmp_path, kind="prompts", source=tmp_path / "p.jsonl")


def test_no_held_out_sum_is_trained_on_in_either_order(tmp_path):
    _, splits = shard(tmp_path, kind="prompts", source="sums")
    train, test = ({frozenset(s["question"][8:-1].split(" + ")) for s in splits[n]} for n in splits)
    assert (len(in_source_order(splits)), train & test) == (400, set())
