"""Starts torchrun, and sends what the ranks print to both the terminal and a log."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from everyrank.errors import StudyError
from everyrank.launch.rank import when_parent_ends


def _environment() -> dict[str, str]:
    defaults = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TOKENIZERS_PARALLELISM": "false"}
    # After SIGTERM, ranks get this many seconds to finish their step and write a checkpoint.
    defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "300"
    # gloo would otherwise listen on whatever the host name resolves to, if it resolves.
    if loopback := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
        defaults["GLOO_SOCKET_IFNAME"] = loopback[0]
    # Ranks set their own threads. Snakemake exports its count, which must not reach the bits.
    libraries = ("OMP", "MKL", "OPENBLAS")
    fixed = {f"{library}_NUM_THREADS": "1" for library in libraries}
    return defaults | os.environ | fixed | {"EVERYRANK_LAUNCHER": str(os.getpid())}


def launch(
    command: list[str],
    ranks: int,
    log: Path | None = None,
) -> int:
    """Run a script on `ranks` ranks of this machine, on a free port, and return the exit status."""
    if ranks < 1:
        raise StudyError(f"a job needs at least one rank, not {ranks}")
    arguments = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *command]
    with ExitStack() as stack:
        outputs = [sys.stdout.fileno()]
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            outputs.append(stack.enter_context(log.open("wb")).fileno())
        sys.stdout.flush()
        _write(outputs, os.fsencode(f"torchrun {shlex.join(arguments)}\n"))
        torchrun = subprocess.Popen(
            [sys.executable, "-m", "everyrank.launch.torchrun", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_environment(),
            # Signals reach it through this process alone, and so only once: a second one would
            # cut short its wait for the ranks' checkpoint.
            start_new_session=True,
        )
        told = []

        def stop(*_: object) -> None:
            if not told:
                told.append(True)
                torchrun.terminate()

        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        if log:  # Under Snakemake, which cannot stop its jobs once it has been killed.
            when_parent_ends(stop, os.getppid())
        assert torchrun.stdout
        for line in torchrun.stdout:
            _write(outputs, line)
        status = torchrun.wait()
        if status < 0:
            _write(
                outputs, f"error: torchrun was killed by {signal.Signals(-status).name}\n".encode()
            )
    return 128 - status if status < 0 else status


def _write(outputs: list[int], line: bytes) -> None:
    for output in list(outputs):
        try:
            os.write(output, line)
        except OSError as error:
            # A closed terminal or a full disk must not end a run that can still checkpoint.
            outputs.remove(output)
            _write(outputs, f"warning: output is lost from here on: {error.strerror}\n".encode())
