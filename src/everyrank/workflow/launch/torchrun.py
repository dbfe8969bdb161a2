"""Runs torchrun again and again, until the job has ended or has failed for good."""

import logging
import os
import signal
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path

from torch.distributed import DistError, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry

from everyrank.study.run_folder import RunFolder
from everyrank.utils import restarts
from everyrank.utils.errors import CAN_GO_ON, describe, reported
from everyrank.utils.restarts import JobNotes, RestartLimit
from everyrank.utils.storage import remove_folder, write_record
from everyrank.workflow.launch.launcher import ELASTIC, JOINS
from everyrank.workflow.launch.rank import when_parent_ends
from everyrank.workflow.launch.rendezvous import BACKEND, Follower, JobHasEnded, Leader


def _run_until_done(given: Namespace, handler: Leader | Follower, notes: JobNotes) -> int:
    limit = RestartLimit(notes)
    while True:
        try:
            run.run(given)
            return 0
        except DistError as error:  # A machine went while the agents were meeting.
            cause, is_here = describe(error), False
        except ChildFailedError as error:
            statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
            if any(status > 0 and status != CAN_GO_ON for status in statuses.values()):
                return 1  # That rank has printed its error, which another try would only repeat.
            # torchrun ends the other ranks with SIGTERM, so that is the least likely cause.
            dead = sorted((s == -signal.SIGTERM, rank, s) for rank, s in statuses.items() if s < 0)
            is_here = bool(dead) and not dead[0][0]
            cause = restarts.killed(*dead[0][1:]) if is_here else "a rank was lost or stopped"
        if isinstance(handler, Leader):
            handler.cause = cause if is_here else None
        # A joiner must not end the job. If it is what keeps failing, its own limit makes it leave.
        is_alone = isinstance(handler, Leader) and not handler.has_joiners
        if is_here or is_alone or JOINS in os.environ:
            limit.count(cause)


def _meet(given: Namespace, notes: JobNotes, stack: ExitStack) -> Leader | Follower:
    address, _, port = given.rdzv_endpoint.rpartition(":")
    node = int(os.environ["SLURM_NODEID"]) if int(given.nnodes) > 1 else 0
    if node or JOINS in os.environ:
        follower = Follower(address, int(port), node or None, int(given.nproc_per_node))
        if not (node or follower.is_of_job(os.environ[JOINS])):
            raise JobHasEnded
        stack.enter_context(suppress(JobHasEnded))
        stack.callback(follower.leave)
        return follower
    leader = Leader(address, int(port), int(given.nnodes), notes)
    if ELASTIC in os.environ:
        folder = RunFolder(Path(os.environ[ELASTIC]))
        remove_folder(folder.elastic)
        record = {"address": address, "port": leader.port, "job": notes.folder.name}
        write_record(folder.rendezvous, "rendezvous", record)
        stack.callback(remove_folder, folder.elastic)
    return leader


def main() -> int:
    when_parent_ends(lambda: os._exit(1), int(os.environ.get("EVERYRANK_LAUNCHER", os.getppid())))
    logging.disable(logging.ERROR)
    given = run.parse_args(sys.argv[1:])
    with ExitStack() as stack:
        if restarts.VARIABLE not in os.environ:  # srun has started it, on a node of its own.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="everyrank-job-"))
            os.environ[restarts.VARIABLE] = folder
        notes = JobNotes(Path(os.environ[restarts.VARIABLE]))
        try:
            handler = _meet(given, notes, stack)
            rendezvous_handler_registry.register(BACKEND, lambda _: handler)
            given.rdzv_backend = BACKEND
            return _run_until_done(given, handler, notes)
        except SignalException as error:
            return 128 + error.sigval
        except JobHasEnded:
            return 0  # The leader's status is the job's.


if __name__ == "__main__":
    with reported():
        status = main()
    sys.stderr.flush()
    os._exit(status)
