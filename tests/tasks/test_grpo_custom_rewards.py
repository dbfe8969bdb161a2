"""A user's own rewards: how they are called, what is recorded, and what is refused."""

import json
import math

import pytest
import torch
from grpo_lab import experiment, needs
from helpers import sharded_study, steps_of, train_here, write_study
from transformers import TrainerState

from everyrank import load_study
from everyrank.tasks.grpo.custom_rewards import Group
from everyrank.tasks.grpo.losses import advantages
from everyrank.tasks.grpo.rewards import Rewards
from everyrank.tasks.grpo.settings import GrpoModel
from everyrank.utils.errors import DataError, StudyError, TrainingError

SAMPLE = {"__key__": "6", "question": "Why?", "answer": "abc", "bonus": [5], "__group__": "g"}
GROUP = Group(SAMPLE, ["a", "bb"], [[1], [2, 2, 3]], TrainerState(global_step=3))


def reward_in(folder, source):
    (folder / "r.py").write_text(source)
    return f"{folder}/r.py:f"


def totals(folder, source, **model):
    rewards = Rewards(GrpoModel(rewards={reward_in(folder, source): 1}, **model))
    return rewards.totals(rewards.scores([GROUP]))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(q, c, a): return len(q + c + a)", [8, 9]),
        ("def f(*given): return len(''.join(given))", [8, 9]),
        ("def f(q, c, a, bonus): return len(c) + bonus.pop()", [6, 7]),
        ("def f(question, completion, bonus): return len(completion) + bonus[0]", [6, 7]),
        ("def f(completion, answer, times=2): return times * len(completion + answer)", [8, 10]),
        ("def f(completion, answer, question): return len(completion * 9 + question)", [13, 22]),
        ("def f(prompt, answer, gold): return len(answer * 9 + gold)", [12, 21]),
        ("def f(q, c, times=2): return times * len(c)", [2, 4]),
        ("def f(completions, question, **_): return [*map(len, question)]", [4, 4]),
        ("def f(completion, *, bonus): return len(completion) + bonus[0]", [6, 7]),
        ("def f(q, c, a, **fields): return fields == {'bonus': [5]}", [1, 1]),
        ("def f(prompts, completions, **columns): return [b[0] for b in columns['bonus']]", [5, 5]),
        (
            "def f(completions, answer): return [len(c + a) for c, a in zip(completions, answer)]",
            [4, 5],
        ),
        (
            "async def f(completions, completion_ids, **_): return [*map(len, completion_ids)]",
            [1, 3],
        ),
        (
            "def f(completions, trainer_state, **_): return [None, trainer_state.global_step]",
            pytest.approx([math.nan, 3], nan_ok=True),
        ),
        ("def f(completion_ids, **_): return [len(set(i)) for i in completion_ids]", [1, 2]),
    ],
)
def test_each_form_of_function_gets_what_it_asks_for(tmp_path, source, expected):
    assert totals(tmp_path, source) == expected


@pytest.mark.slow
@needs("trl")
def test_trls_own_reward_works_unchanged(tmp_path):
    reference = reward_in(tmp_path, "from trl.rewards import think_format_reward as f")
    rewards = Rewards(GrpoModel(rewards={reference: 1}, reward_messages=True))
    group = GROUP._replace(texts=["<think>a</think>b", "b"])
    assert rewards.totals(rewards.scores([group])) == [1, 0]


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("def f(q, c, a): return 1 / 0", r"raised ZeroDivisionError.*r\.py, line 1\)"),
        ("def f(q, c, a): exit(0)", "raised SystemExit"),
        ("def f(q, c, a): return float('nan')", "returned nan"),
        ("def f(q, c, a): pass", "returned None"),
        ("def f(completions, **_): return [1]", r"returned \[1\]"),
        ("def f(completions, **_): return [1, float('inf')]", "returned inf"),
        ("def f(q, c, a):\n while True: pass", "took more than 0.1 s"),
        ("import time\ndef f(q, c, a):\n try: time.sleep(60)\n except: return 0", "took more"),
    ],
)
def test_a_fault_names_the_reward_and_the_prompt(tmp_path, source, fault):
    with pytest.raises(TrainingError, match=rf"r\.py:f {fault}.* prompt 'Why\?' \(number 7\)"):
        totals(tmp_path, source, reward_timeout=0.1 if "took" in fault else None)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("def f(q, c, a, tests): pass", r"needs tests.*keep: \[tests\]"),
        ("def f(completion, tests): pass", "needs tests"),
        ("def f(prompts, completions, tests, **_): pass", "needs tests"),
        ("def f(): pass", "does not take the completion"),
        ("class f: pass", "is not a function"),
        ("f = 3", "is not a function"),
    ],
)
def test_check_refuses_a_function_that_cannot_be_called(tmp_path, source, fault):
    run = {"task": "grpo", "dataset": "d", "model": {"rewards": {reward_in(tmp_path, source): 1}}}
    with pytest.raises(StudyError, match=fault):
        load_study(write_study(tmp_path, {"d": {"kind": "prompts", "source": "sums"}}, {"e": run}))


def test_rewards_of_one_name_get_columns_of_their_own():
    model = GrpoModel(rewards={"length": 1, "a.py:length": 1, "a.py:f": 1})
    assert [*model.reward_columns().values()] == ["reward_length", "reward_a_length", "reward_f"]


def test_a_run_without_answers_records_each_reward_and_no_accuracy(tmp_path, tiny):
    rows = [{"question": f"What is {n}?", "bonus": 3} for n in range(12)]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"kind": "prompts", "source": tmp_path / "p.jsonl", "keep": ["bonus"]}
    weights = {reward_in(tmp_path, "def f(completion, bonus): return bonus"): 2, "length": 1}
    keys = {"steps": 2, "epochs": None, "parity_steps": 0, "best_by": "validation_reward"}
    runs = {"e": experiment(tiny, {"rewards": weights}, **keys), "maths": experiment(tiny)}
    study = sharded_study(tmp_path, {"sums": data | {"split": {"validation": 0.2}}}, runs)
    metrics = train_here(study)["metrics"]
    columns = [(step, "reward") for step in steps_of(study, "e")]
    columns += [(metrics, f"{at}_reward") for at in ("initial_test", "test", "best_validation")]
    for record, name in columns:
        assert record[f"{name}_f"] == 3
        assert record[name] == pytest.approx(6 + record[f"{name}_length"])
    assert not any("accuracy" in name for name in metrics)
    with pytest.raises(DataError, match="accuracy needs answers"):
        train_here(study, "maths")


def test_an_async_reward_keeps_what_belongs_to_its_loop(tmp_path):
    source = """import asyncio
limit = asyncio.Semaphore(1)
async def one(text):
    async with limit:
        return await asyncio.sleep(0.001, len(text))
async def f(completions, **_):
    return await asyncio.gather(*map(one, completions))
"""
    rewards = Rewards(GrpoModel(rewards={reward_in(tmp_path, source): 1}))
    assert rewards.totals(rewards.scores([GROUP, GROUP])) == [1, 2, 1, 2]


def test_a_completion_without_a_reward_has_no_part_in_its_group():
    rewards = torch.tensor([[1, math.nan, 3], [2, math.nan, 2], [math.nan] * 3])
    expected = [-(0.5**0.5), 0, 0.5**0.5] + [0] * 6
    assert advantages(rewards).tolist() == pytest.approx(expected, abs=1e-3)


def test_a_run_leaves_out_unscored_completions_and_passes_trls_state(tmp_path, tiny):
    source = """def f(completions, trainer_state, **_):
    state = trainer_state
    value = state.global_step + state.max_steps * 10 + state.epoch
    return [value, None] * 2 if completions[1:] else [None]
"""
    own = experiment(tiny, {"rewards": {reward_in(tmp_path, source): 1}, "kl": 0}, global_batch=6)
    study = sharded_study(tmp_path, {"sums": {"kind": "prompts", "source": "sums"}}, {"e": own})
    assert study.run("e").settings.depends_on_length()
    assert "test_reward" not in train_here(study)["metrics"]
    found = [
        (step["reward"], step["grad_norm"], step["no_signal"]) for step in steps_of(study, "e")
    ]
    assert found == [(40 + 1.5 * done, 0, 1) for done in range(4)]
