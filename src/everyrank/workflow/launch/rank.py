"""What every rank does around its work. It imports no torch, so that it can start first."""

import os
import resource
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from everyrank.utils.errors import CAN_GO_ON, EveryrankError, Interrupted, describe
from everyrank.utils.installation import is_users_file


def when_parent_ends(action: Callable[[], object], parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        action()

    threading.Thread(target=watch, daemon=True).start()


def _follow_torchrun() -> None:
    """torchrun gives ranks sessions of their own, so killing it or its group would miss them."""
    when_parent_ends(lambda: os._exit(1), os.getppid())
    # Had torchrun died before this rank looked, the parent would be someone else already.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        try:
            socket.create_connection(address, timeout=30).close()
        except OSError as error:
            raise Interrupted(f"torchrun has gone, or given up this start ({error})") from error


def _use_batch_scheduling() -> None:
    """Keep this thread, and those that it starts, from preempting others when they wake.

    gloo's socket thread would interrupt the holder of a lock that it needs, and spin on that lock
    for a whole time slice. With every core busy, that costs a tenth of a small model's step.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        try:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        except OSError as error:  # Some sandboxes have no other policy.
            print(f"steps may be slower without batch scheduling: {error.strerror}", flush=True)


def fixed_hash_seed() -> str:
    """Python orders a set of strings anew in each process, unless it is started with this."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return chosen if chosen.isdigit() else "0"


def _restart_in(environment: dict[str, str]) -> NoReturn:
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def fix_hash_seed() -> None:
    """Our launcher has done this already. A rank that was started by hand starts again."""
    if os.environ.get("PYTHONHASHSEED") != fixed_hash_seed():
        _restart_in(os.environ | {"PYTHONHASHSEED": fixed_hash_seed()})


def restart_pinned() -> None:
    """Start this program again with the pins of `portable`, unless it has them."""
    from everyrank.study.portability import PINNED, with_pins  # Late: torchrun imports us too.

    # Only once, or code that sets one of the variables when it is imported would never get on.
    if PINNED not in os.environ:
        _restart_in(with_pins(os.environ))


def allow_open_files() -> None:
    """A shuffled epoch reads from all shards at once, and the usual limit is 1,024 files."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if resource.RLIM_INFINITY not in (allowed, ceiling):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(ceiling, 1 << 18)), ceiling))


def user_traceback(error: BaseException) -> str:
    """Format an error with only the frames of the user's own code, if it has passed through any."""
    found = traceback.TracebackException.from_exception(error)
    if frames := [frame for frame in found.stack if is_users_file(frame.filename)]:
        found.stack = traceback.StackSummary.from_list(frames)
    return "".join(found.format())


def run_as_rank(work: Callable[[], object]) -> NoReturn:
    """Do the work, under torchrun or plain Python, and exit with a fitting status."""
    who = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
    status = 1
    try:
        fix_hash_seed()
        _use_batch_scheduling()
        allow_open_files()
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _follow_torchrun()
        elif launcher := os.environ.get("EVERYRANK_LAUNCHER"):
            when_parent_ends(lambda: os._exit(1), int(launcher))
        work()
        status = 0
    except Interrupted as error:
        status = CAN_GO_ON
        sys.stderr.write(f"{error}\n" * (os.environ.get("RANK", "0") == "0"))
    except EveryrankError as error:
        sys.stderr.write(f"error: {who}{error}\n")
    except Exception as error:  # Shown in full, unless it only echoes another rank's failure.
        from everyrank.core.distributed import is_lost_peer

        if is_lost_peer(error):
            status = CAN_GO_ON
            # A wrong interface or a full /dev/shm looks the same, but for its words.
            cause = "" if " by peer" in str(error) else f" or cannot be reached: {describe(error)}"
            sys.stderr.write(f"{who}stopping, because another rank has gone{cause}\n")
        else:
            sys.stderr.write(f"error: {who}{user_traceback(error)}")
    sys.stdout.flush()
    sys.stderr.flush()
    # An orderly exit would wait on collectives that a failed rank never joins.
    os._exit(status)
