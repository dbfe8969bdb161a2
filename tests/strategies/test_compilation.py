"""`compile`: one hash on any ranks, and no silent return to eager."""

import copy

import pytest
import torch
from helpers import ROOT, on_ranks, own_task_study, result_of, sharded_study, steps_of, train_here

from everyrank import EveryrankError
from everyrank.core.fixed_point import FixedPointSum
from everyrank.strategies import compilation

TASKS = "compiled_tasks.py"


@pytest.mark.slow
def test_one_hash_on_any_ranks_sharded_or_resumed_with_a_cold_or_a_warm_cache(
    tmp_path, monkeypatch
):
    eager = {"task": f"{ROOT}/tests/support/{TASKS}:SeveralLengths", "dataset": "rows", "steps": 6}
    eager |= {"global_batch": 4, "micro_batch": 2, "parity_steps": 2}
    names = ("one", "two", "sharded", "resumed")
    experiments = dict.fromkeys(names, eager | {"compile": True}) | {"eager": eager}
    datasets = {"rows": {"kind": "table", "source": "demo-table"}}
    study = sharded_study(tmp_path, datasets, experiments)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cold"))
    on_ranks(1, study, "one", "eager", "resumed@3")
    on_ranks(2, study, "resumed", "two", "sharded+")
    results = [result_of(study, name) for name in names]
    assert len({result["weights_sha256"] for result in results}) == 1
    assert results[-1]["resumed_from_step"] == 3
    assert all(check["passed"] for result in results for check in result["checks"])
    assert results[0]["environment"]["compiler"]
    assert results[0]["weights_sha256"] != result_of(study, "eager")["weights_sha256"]
    losses = [[step["loss"] for step in steps_of(study, name)] for name in ("one", "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_integer_sum_has_the_same_bits(dtype):
    torch.manual_seed(0)
    sizes, sums = [5, 300_000, 33], []
    terms = [[torch.randn(size) * scale for size in sizes] for scale in (1e5, 1, 1e-6, 1e5, 1)]
    terms[-1][1][7] = torch.nan
    for term in terms:  # Ties go to the even integer.
        term[0] = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5]) * 2.0**-40
    terms[3][2][:5] = torch.tensor([1024, -1024, 1023.9999, 3e38, -3e38])
    terms = [[tensor.to(dtype) for tensor in term] for term in terms]
    for compiled in (False, True):
        total = FixedPointSum(sizes, torch.device("cpu"), 40, len(terms))
        for first in (0, 1):
            largest = [total.add(term, compiled=compiled) for term in terms[first:]]
            sums.append((largest, torch.cat(total.take(torch.float64)).numpy().tobytes()))
    assert sums[:2] == sums[2:]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("CallsOnlyParts", "the loss ran no compiled block"),
        ("BranchesOnValues", "_Branches cannot be compiled as one graph"),
    ],
)
def test_a_model_that_would_run_eagerly_is_refused(tmp_path, task, cause):
    with pytest.raises(EveryrankError, match=cause):
        train_here(own_task_study(tmp_path, task, TASKS, compile=True))


def test_a_disabled_compiler_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(EveryrankError, match="torch ran the model eagerly"):
        train_here(own_task_study(tmp_path, "SeveralLengths", TASKS, compile=True))


def test_too_many_shapes_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_MOST_GRAPHS", 0)
    with pytest.raises(EveryrankError, match="Pad or pack the rows"):
        train_here(own_task_study(tmp_path, "SeveralLengths", TASKS, compile=True))


def test_a_missing_compiler_is_refused_with_the_study(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(EveryrankError, match="no-such-compiler is not on PATH"):
        own_task_study(tmp_path, "SeveralLengths", TASKS, compile=True)


@pytest.mark.parametrize("other", [{"portable": True}, {"tensor_slices": 2}])
def test_keys_that_do_not_go_with_it_are_refused(tmp_path, other):
    with pytest.raises(EveryrankError, match="compile does not go with"):
        own_task_study(tmp_path, "SeveralLengths", TASKS, compile=True, **other)


def test_a_copy_of_a_compiled_block_uses_its_own_weights():
    block = torch.nn.Linear(2, 1, bias=False).eval()
    block.__class__ = compilation._Compiler(block).subclass_of(torch.nn.Linear)
    other = copy.deepcopy(block)
    torch.nn.init.zeros_(other.weight)
    assert other(torch.ones(2)) == 0 != block(torch.ones(2))
