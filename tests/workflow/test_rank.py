"""How a rank's process is set up."""

import os
import sys

import pytest
from helpers import run

SHOW_A_THREADS_POLICY = """
import errno, os, threading
from everyrank.workflow.launch.rank import run_as_rank

def refuse(*_):
    raise OSError(errno.EINVAL, "not here")

def work():
    thread = threading.Thread(target=lambda: print(os.sched_getscheduler(0)))
    thread.start()
    thread.join()

{beforehand}
run_as_rank(work)
"""


def output_after(beforehand):
    return run(sys.executable, "-c", SHOW_A_THREADS_POLICY.format(beforehand=beforehand)).stdout


def can_choose_a_policy():
    choose = "import os; os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))"
    chosen = run(sys.executable, "-c", choose, check=False).returncode == 0
    return chosen and os.sched_getscheduler(0) == os.SCHED_OTHER


pytestmark = pytest.mark.skipif(not can_choose_a_policy(), reason="the scheduling policy is fixed")


def test_a_ranks_threads_are_scheduled_as_batch_work():
    assert output_after("") == f"{os.SCHED_BATCH}\n"


def test_a_policy_that_the_user_chose_stays():
    idle = "os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))"
    assert output_after(idle) == f"{os.SCHED_IDLE}\n"


def test_a_refusal_is_reported_and_the_work_is_done():
    assert output_after("os.sched_setscheduler = refuse").endswith(f"not here\n{os.SCHED_OTHER}\n")
