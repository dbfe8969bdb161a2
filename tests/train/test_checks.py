"""The checks of a run pass on healthy ones, and catch each planted fault."""

import pytest
from helpers import (
    checks_of,
    result_of,
)
from torch.distributed.fsdp import FSDPModule
from training_lab import HEALTHY, task_of, weights_of


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_passes_its_checks_and_loads_in_one_process(training, name):
    is_too_old = not hasattr(FSDPModule, "set_reduce_scatter_unused_params")
    if name == "awkward_fsdp" and is_too_old:
        pytest.skip("this torch's FSDP cannot train a task with has_unused_parameters")
    checks = checks_of(result_of(training, name))
    assert checks.keys() >= {"exactly_once", "ranks_agree", "parity", "repeatable"}
    assert all(check["passed"] for check in checks.values()), checks
    task_of(training, name)[1].load_state_dict(weights_of(training, name), strict=True)


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ("dropped_sample", {"exactly_once"}),
        ("repeated_sample", {"exactly_once"}),
        ("repeated_tokens", {"exactly_once"}),
        ("skipped_all_reduce", {"ranks_agree", "parity"}),
        ("sum_for_mean", {"parity"}),
        ("drifting_buffer", {"ranks_agree"}),
    ],
)
def test_a_planted_fault_fails_its_check(training, fault, failing):
    checks = checks_of(result_of(training, fault))
    assert {name for name, check in checks.items() if not check["passed"]} == failing


def test_the_ledger_says_what_went_missing(training):
    detail = checks_of(result_of(training, "repeated_sample"))["exactly_once"]["detail"]
    assert "240 of 240 samples" in detail
    assert "2 missing, 2 repeated" in detail


@pytest.mark.parametrize("fault", ["nan_exact", "nan_ddp", "nan_fsdp", "overflow"])
def test_a_bad_gradient_on_one_rank_stops_all_at_that_step(training, fault):
    for rank in (0, 1):
        assert "step 1: " in training.error_of(fault, rank)
    assert not (training.run(fault).folder / "result.json").exists()


@pytest.mark.parametrize(
    ("job", "cause"),
    [("lone_row", "step 8 ends with a micro-batch of one row"), ("small_images", "of 12 x 12")],
)
def test_a_model_that_cannot_take_the_data_is_refused_before_step_one(training, job, cause):
    assert cause in training.error_of(job, 1)


def test_a_check_with_nothing_to_compare_does_not_apply(training):
    one, two = (checks_of(result_of(training, f"cnn_{size}")) for size in (1, 2))
    assert [name for name, check in one.items() if not check["applies"]] == ["ranks_agree"]
    assert all(check["applies"] for check in two.values())
    assert two.keys() - one.keys() == {"cross_check"}
