"""Imports torch once, and forks a process for each script that is sent to its socket.

It imports nothing of everyrank or of a user, so each script reads their code as it is by then.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_PRELOADED = (
    "numpy",
    "pydantic",
    "ruamel.yaml",
    "torch",
    "torch._dynamo",
)  # Optimizers import the last.
_SECONDS_BETWEEN_LOOKS = 0.5


def _next_connection(listener: socket.socket, pipeline: int) -> socket.socket:
    """Return in a forked process. This one serves until the pipeline has ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps them.
    listener.settimeout(_SECONDS_BETWEEN_LOOKS)
    while Path(f"/proc/{pipeline}").exists():
        with suppress(TimeoutError):
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def _wait_for(child: int, connection: socket.socket) -> None:
    """Stand in for the launcher as the script's parent: pass on its SIGTERM, and end with it."""

    def follow_launcher() -> None:
        try:
            while connection.recv(1):
                os.kill(child, signal.SIGTERM)
        finally:
            os._exit(1)

    connection.sendall(b"started\n")
    threading.Thread(target=follow_launcher, daemon=True).start()
    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def main() -> None:
    listener, pipeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # Or each process would copy the pages that its collector visits.
    connection = _next_connection(listener, pipeline)
    _, (output,), _, _ = socket.recv_fds(connection, 1, 1)
    with connection.makefile("rb") as request:
        command, variables = json.loads(request.readline())
    os.environ.update(variables, EVERYRANK_LAUNCHER=str(os.getpid()))
    if child := os.fork():
        os.close(output)
        _wait_for(child, connection)
    connection.close()
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.close(output)
    sys.argv, sys.orig_argv = command, [sys.executable, "-u", *command]
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main()
