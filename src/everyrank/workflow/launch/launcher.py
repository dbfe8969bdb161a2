"""Starts torchrun, and sends what the ranks print to both the terminal and a log."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType

from everyrank.utils.errors import StudyError
from everyrank.workflow.launch import forking, gpus, slurm
from everyrank.workflow.launch.rank import fixed_hash_seed, when_parent_ends

_LOOPBACK = "127.0.0.1"
# What torchrun would tell a lone rank. With port 0, its store takes any free one.
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ALONE |= {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": "0"}


def _environment(address: str) -> dict[str, str]:
    defaults = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TOKENIZERS_PARALLELISM": "false"}
    # After SIGTERM, ranks get this many seconds to finish their step and write a checkpoint.
    defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "300"
    # glibc would hand each step's activations back to the kernel, and fault them in again.
    defaults |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    # gloo would otherwise listen on whatever the host name resolves to, if it resolves.
    for _, name in socket.if_nameindex() if address == _LOOPBACK else ():
        if name in ("lo", "lo0"):
            defaults["GLOO_SOCKET_IFNAME"] = name
    # Ranks set their own threads. Snakemake exports its count, which must not reach the bits.
    fixed = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    return defaults | os.environ | fixed | {"PYTHONHASHSEED": fixed_hash_seed()}


def launch(
    command: list[str],
    ranks: int,
    device: str = "cpu",
    nodes: int = 1,
    log: Path | None = None,
    quiet: bool = False,
    variables: Mapping[str, str] = MappingProxyType({}),
) -> int:
    """Run a script on `ranks` ranks, meeting on a free port, and return the exit status."""
    if ranks < 1 or ranks % nodes:
        raise StudyError(f"{ranks} ranks cannot be shared among {nodes} nodes")
    torchrun = [sys.executable, "-P", "-m", "everyrank.workflow.launch.torchrun"]
    if nodes > 1:
        address = slurm.first_node_address()
        environment, arguments = _environment(address), slurm.rendezvous(nodes, address)
        torchrun = [*slurm.on_each_node(nodes), *torchrun]
    else:
        environment = _environment(_LOOPBACK) | {"EVERYRANK_LAUNCHER": str(os.getpid())}
        arguments = ["--standalone", f"--local-addr={_LOOPBACK}"]
    arguments += [f"--nproc-per-node={ranks // nodes}", *command]
    if ranks == 1 and not command[0].startswith("-"):  # torchrun would take seconds to start.
        torchrun, arguments = [sys.executable, "-u"], command
        environment |= _ALONE
    environment |= variables
    with ExitStack() as stack:
        outputs = [] if quiet else [sys.stdout.fileno()]
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            outputs.append(stack.enter_context(log.open("wb")).fileno())
        if device == "cuda" and nodes == 1:
            count = max(1, min(ranks, gpus.most_for_one_job()))  # With fewer, ranks share them.
            environment |= gpus.environment_for(stack.enter_context(gpus.lease(count)))
        sys.stdout.flush()
        program = "python" if arguments is command else "torchrun"
        _write(outputs, os.fsencode(f"{program} {shlex.join(arguments)}\n"))
        may_fork = arguments is command and device == "cpu"
        forked = forking.fork(command, environment) if may_fork else None
        child = forked or _start([*torchrun, *arguments], environment)
        # Slurm signals the ranks itself, and srun answers SIGTERM by killing them at once.
        # Snakemake, which passes a log, cannot stop its jobs once it has been killed.
        return _supervise(child, outputs, passes_signals=nodes == 1, ends_with_parent=bool(log))


def _start(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    # In a session of its own, so that a signal to the group reaches it once, through this process.
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        start_new_session=True,
    )


def _supervise(
    child: subprocess.Popen[bytes] | forking.ForkedProcess,
    outputs: list[int],
    passes_signals: bool,
    ends_with_parent: bool,
) -> int:
    once = threading.Lock()

    def stop(*_: object) -> None:
        if once.acquire(blocking=False) and passes_signals:
            child.terminate()

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        if ends_with_parent:
            when_parent_ends(stop, os.getppid())
        for line in child.stdout or ():
            _write(outputs, line)
        status = child.wait()
    if status < 0:
        _write(outputs, f"error: the job was killed by {signal.Signals(-status).name}\n".encode())
    return 128 - status if status < 0 else status


def _write(outputs: list[int], line: bytes) -> None:
    for output in list(outputs):
        try:
            os.write(output, line)
        except OSError as error:
            # A closed terminal or a full disk must not end a run that can still checkpoint.
            outputs[:] = [other for other in outputs if other != output]
            _write(outputs, f"warning: output is lost from here on: {error.strerror}\n".encode())
