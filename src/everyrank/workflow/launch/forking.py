"""Starts a lone rank from a fork server, which spares each run of a sweep the import of torch."""

import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from everyrank.utils import restarts
from everyrank.utils.storage import digest_of
from everyrank.workflow.launch import fork_server

_OFFER = "EVERYRANK_FORK_SERVERS"
_LONGEST_FOLDER = 90  # A socket's whole path has at most 107 bytes.


def offer_fork_servers() -> None:
    """Let the jobs that this process starts share them, until it ends."""
    folder = tempfile.mkdtemp(prefix="everyrank-")  # Only its owner can reach the sockets.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        os.environ[_OFFER] = f"{os.getpid()}:{folder}"


class ForkedProcess:
    """As much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, connection: socket.socket, command: list[str], job: str) -> None:
        reading, writing = os.pipe()
        self.stdout, self._connection = os.fdopen(reading, "rb"), connection
        self._replies = connection.makefile("rb")
        with os.fdopen(writing, "wb"):
            socket.send_fds(connection, [b"\0"], [writing])
        connection.sendall(json.dumps([command, {restarts.VARIABLE: job}]).encode() + b"\n")
        if not self._replies.readline():
            raise ConnectionResetError("it has ended")

    def terminate(self) -> None:
        with suppress(BrokenPipeError):  # It has ended already.
            self._connection.send(b"\0")

    def wait(self) -> int:
        with self._connection, self._replies, self.stdout:
            # Without a reply its parent was killed, and a rank ends with its parent.
            return int(self._replies.readline() or -signal.SIGKILL)


def _start_server(path: Path, pipeline: str, environment: dict[str, str]) -> None:
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        subprocess.Popen(
            [sys.executable, "-P", "-u", fork_server.__file__, str(listener.fileno()), pipeline],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


def fork(command: list[str], environment: dict[str, str], job: str) -> ForkedProcess | None:
    """Return None if the script needs a process of its own, where a failed import shows too."""
    pipeline, _, folder = os.environ.get(_OFFER, "").partition(":")
    if not (folder and Path(folder).is_dir()):
        return None
    # Libraries read variables as they are imported, so each environment has its own server.
    path = Path(folder, digest_of([sys.executable, str(Path.cwd()), environment])[:16])
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _start_server(path, pipeline, environment)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
        return ForkedProcess(connection, command, job)
    except ConnectionError as error:
        connection.close()
        print(f"starting without the fork server: {error}", flush=True)
        return None
