"""The accuracy reward, and the sum of all rewards."""

import json
import signal

import pytest
from helpers import DIGITS_REWARD, SHARED, in_source_order, needs_shared, shard

from everyrank import accuracy_reward
from everyrank.tasks.grpo.custom_rewards import Group
from everyrank.tasks.grpo.rewards import Rewards, steps_reward
from everyrank.tasks.grpo.settings import GrpoModel
from everyrank.tasks.language import equivalence
from everyrank.tasks.language.accuracy import review_references, score
from everyrank.utils.errors import DataError
from everyrank.utils.findings.training import UNMATCHABLE_ANSWERS


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("So 1,250", "1250", "250"),
        ("It costs $1,250.00.", "1250", "0"),
        ("It costs $5 and $6", "6", "5"),
        (r"\boxed{1{,}250} after 3 tries", "1250", "3"),
        (r"\boxed{\frac{1}{2}}", "0.5", "1"),
        (r"\boxed{-\$5}", "-5", "5"),
        ("10-7", "7", "3"),
        ("#### 17 apples\nI checked it 2 times.", "17", "2"),
        ("#### Step 1\n#### 0", "0", "1"),
        ("#### Step 2\nThe answer is 17. I checked it 2 times.", "17", "2"),
        ("<think>maybe 4</think>no idea", "no idea", "4"),
        (r"\fbox{\sqrt{98}}", r"7\sqrt{2}", "2"),
        (r"So it is $5\sqrt{3}$.", r"\sqrt{75}", "3"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
        (r"\boxed{\frac{\cos x}{\sin x}}", r"\cot x", r"\tan x"),
        ("The answer is (1, 8).", r"\left( 1, 8 \right)", "(8, 1)"),
        (
            r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}",
            r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}",
            "2",
        ),
        (r"\boxed{\lfloor 1-\sqrt{\infty} \rfloor}", r"\lfloor1-\sqrt{\infty}\rfloor", "1"),
        (r"\boxed{25\%}", "0.25", "2.5"),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}", "2^{-98}"),
        (r"\boxed{3 or 4}", "4, 3", "3"),
        (r"\boxed{4:30}", "04:30", "2:15"),
        (r"\boxed{\text{Listen}}", "listen", "silent"),
        (r"\boxed{B}, and not C", r"\text{(B)}", "C"),
        ("It is Paris.", "paris", "It"),
        ("It is not true", "not true", "true"),
        ("The answer is B. It is not A", "B", "A"),
        ("The answer is (B) Paris.", "B", "C"),
        ("The answer is the city of Paris. Or Rome", "Paris", "Rome"),
        ("<answer>Paris</answer> and not Rome", "Paris", "Rome"),
        ("<answer>x^2+1</answer> in 2 steps", "1+x^2", "2"),
        (r"\boxed{2024-03-01}", "2024-3-1", "2024-02-02"),
        (r"\boxed{4:5}", "4:5", "4:05"),
        (r"\boxed{5 hours}", "5 hrs", "5 minutes"),
        (r"\boxed{0.00001}", "1e-05", "1e-06"),
        (r"\boxed{2e-1}", "-1+2e", "0.2"),
        (r"\boxed{17}", r"Add them to get $\boxed{17}$, in 2 steps.", "It is 2"),
    ],
)
def test_a_completion_matches_its_answer_and_no_other(completion, right, wrong):
    assert [accuracy_reward(completion, answer) for answer in (right, wrong)] == [1, 0]


@pytest.mark.parametrize("completion", ["The answer is (A) or (B)", "It could be B or A"])
def test_naming_two_choices_earns_nothing(completion):
    assert [accuracy_reward(completion, answer) for answer in "AB"] == [0, 0]


@pytest.mark.parametrize(
    "costly",
    [
        "9^{9^{9^9}}",
        "99999999!",
        "(x+y+z+1)^{60}",
        r"\sum_{n=1}^{10^9} n^n",
        r"\sqrt[9^{9^9}]{2}",
        "|x" * 40,
        "x^" * 60 + "2",
        "(" * 90 + "1" + ")" * 90,
        "+".join(rf"\frac{{1}}{{{a}+{b}}}" for a, b in zip("acgkmp", "bfhlnq", strict=True)),
    ],
)
def test_a_costly_answer_is_compared_as_text_and_no_clock_is_set(costly, monkeypatch):
    monkeypatch.setattr(signal, "alarm", lambda _: pytest.fail("a time-out was set"))
    assert equivalence.formula_of(costly) is None
    scores = [accuracy_reward(rf"\boxed{{{costly}}}", answer) for answer in (costly, "x+77")]
    assert scores == [1, 0]
    assert equivalence.same.__wrapped__("x+x", "2x")


def test_references_that_do_not_match_themselves_are_refused_or_not_scored():
    answers = ["7", r"7\sqrt{2}", "So #### 3", r"\frac{1}{2", "Paris"]
    splits = {"train": [{"answer": answer} for answer in answers], "test": []}
    with pytest.raises(DataError, match="1 of 5 train references do not match themselves"):
        review_references(splits, UNMATCHABLE_ANSWERS)
    scored = score(
        [{"question": "?"} | s for s in splits["train"]], ["7"] * 5, [True] * 4 + [False]
    )
    assert (scored["accuracy"], scored["cut_off"]) == ((1, 4), (1, 5))


@needs_shared
def test_the_odd_answers():
    for line in (SHARED / "odd-files/answers.jsonl").read_text().splitlines():
        case = json.loads(line)
        assert accuracy_reward(case["completion"], case["answer"]) == case["expected"], case


@needs_shared
def test_all_gsm8k_references_get_full_marks_and_their_neighbours_none(tmp_path):
    record, splits = shard(tmp_path, kind="prompts", source=SHARED / "gsm8k")
    assert record["splits"] == {"train": 7473, "test": 1319}
    for sample in in_source_order(splits):
        number = int(sample["answer"].split("####")[1].replace(",", ""))
        assert accuracy_reward(sample["answer"], str(number)) == 1
        assert accuracy_reward(f"It is {number:,}.", sample["answer"]) == 1
        assert accuracy_reward(f"It is {number + 1}.", sample["answer"]) == 0


def total(rewards, completion, answer, tokens=1):
    group = Group({"question": "q", "answer": answer}, [completion], [[0] * tokens])
    return rewards.totals(rewards.scores([group]))[0]


def test_rewards_are_weighted(tmp_path):
    (tmp_path / "r.py").write_text(DIGITS_REWARD)
    weights = {"accuracy": 2, "format": 0.5, "length": 1, f"{tmp_path}/r.py:digits": 10}
    rewards = Rewards(GrpoModel(rewards=weights, max_new_tokens=8))
    assert total(rewards, "#### 17", "17", 2) == 2 + 0.5 - 0.25 + 20
    assert total(rewards, "It is Paris.", "paris", 0) == 2


@pytest.mark.parametrize(
    ("completion", "thirds"),
    [
        ("#### 12", 0),
        ("x = 12. It is 12.", 0),
        ("1. a\n2. b\nStep 3:", 0),
        ("3 + 4 = 7. 3+4 = 7.\n3 + 4 = 7", 1),
        ("Step 1: add the apples\nStep 2: add the apples", 1),
        (r"She has 1.5 * 4 = 6 left. So $6 \times 2 = 12$.", 2),
        ("1. Count the red ones\n2) 8/2=4\n**Step 3:** take them away\n9 - 4 = 5", 3),
    ],
)
def test_the_reward_for_steps_counts_different_calculations_and_numbered_lines(completion, thirds):
    assert steps_reward(completion) == thirds / 3
    assert total(Rewards(GrpoModel(rewards={"steps": 3})), completion, "1") == thirds
