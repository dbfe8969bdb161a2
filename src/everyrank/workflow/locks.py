"""Clears the locks of a killed Snakemake, but never those of one that is still running."""

import fcntl
import os
import socket
from pathlib import Path


def clear_stale_locks(state: Path = Path(".snakemake")) -> None:
    """Every Snakemake of this pipeline holds a shared file lock, which dies with its process."""
    state.mkdir(exist_ok=True)
    alive = os.open(state / "everyrank.alive", os.O_RDWR | os.O_CREAT, 0o666)  # Never closed.
    host = socket.gethostname().encode()
    try:
        fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(alive, fcntl.LOCK_SH)
        return
    except OSError:
        return  # Without file locks nothing can be known; Snakemake will ask for --unlock.
    locks = list(state.glob("locks/*.lock"))
    # Some network file systems keep such locks per machine, so another host's may be live.
    if not locks or os.pread(alive, 1024, 0) == host:
        for lock in locks:
            lock.unlink()
        os.ftruncate(alive, 0)
        os.pwrite(alive, host, 0)
    fcntl.flock(alive, fcntl.LOCK_SH)
