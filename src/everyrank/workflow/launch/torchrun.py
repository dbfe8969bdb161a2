"""torchrun itself, with one line about a failed rank in place of a page of its own traceback."""

import logging
import os
import signal
import sys

from everyrank.workflow.launch.rank import when_parent_ends


def main() -> int:
    if "EVERYRANK_LAUNCHER" not in os.environ:  # One of several that srun has started.
        os.environ["PET_NODE_RANK"] = os.environ["SLURM_NODEID"]
    launcher = int(os.environ.get("EVERYRANK_LAUNCHER", os.getppid()))
    when_parent_ends(lambda: os._exit(1), launcher)

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        # torchrun ends the other ranks with SIGTERM; those are not the cause.
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                name = signal.Signals(-failure.exitcode).name
                print(f"error: rank {rank} was killed by {name}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)
