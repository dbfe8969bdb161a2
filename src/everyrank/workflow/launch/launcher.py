"""Starts torchrun, and sends what the ranks print to both the terminal and a log."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType

from everyrank.utils import restarts
from everyrank.utils.errors import StudyError, TrainingError
from everyrank.utils.storage import Record
from everyrank.workflow.launch import forking, gpus, slurm
from everyrank.workflow.launch.addresses import LOOPBACK, free_port, reachable_address
from everyrank.workflow.launch.rank import fixed_hash_seed, when_parent_ends

ELASTIC, JOINS = "EVERYRANK_ELASTIC", "EVERYRANK_JOINS"
"""For our torchrun: the run's folder if others may join, or the job that it joins."""
# What torchrun would tell a lone rank. With port 0, its store takes any free one.
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ALONE |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "0"}


def _environment(address: str) -> dict[str, str]:
    defaults = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TOKENIZERS_PARALLELISM": "false"}
    # After SIGTERM, ranks get this many seconds to finish their step and write a checkpoint.
    defaults["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "300"
    # glibc would hand each step's activations back to the kernel, and fault them in again.
    defaults |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    # gloo would otherwise listen on whatever the host name resolves to, if it resolves.
    for _, name in socket.if_nameindex() if address == LOOPBACK else ():
        if name in ("lo", "lo0"):
            defaults["GLOO_SOCKET_IFNAME"] = name
    # Ranks set their own threads. Snakemake exports its count, which must not reach the bits.
    fixed = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    return defaults | os.environ | fixed | {"PYTHONHASHSEED": fixed_hash_seed()}


def _torchrun(
    ranks: int, nodes: int, elastic: Path | None, joins: Record | None
) -> tuple[list[str], list[str], dict[str, str]]:
    """Return the program, its options and its environment."""
    program = [sys.executable, "-P", "-m", "everyrank.workflow.launch.torchrun"]
    if joins:
        address, port = joins["address"], joins["port"]
    else:
        address = reachable_address() if elastic or nodes > 1 else LOOPBACK
        port = free_port(address) if nodes > 1 else 0
    environment = _environment(address)
    environment |= {ELASTIC: str(elastic)} if elastic else {}
    environment |= {JOINS: joins["job"]} if joins else {}
    options = [f"--nnodes={nodes}", f"--rdzv-endpoint={address}:{port}"]
    options.append(f"--nproc-per-node={ranks // nodes}")
    return [*(slurm.on_each_node(nodes) if nodes > 1 else ()), *program], options, environment


def launch(
    command: list[str],
    ranks: int,
    device: str = "cpu",
    nodes: int = 1,
    log: Path | None = None,
    quiet: bool = False,
    variables: Mapping[str, str] = MappingProxyType({}),
    elastic: Path | None = None,
    joins: Record | None = None,
) -> int:
    """Run a script on `ranks` ranks, again if one of them dies, and return the exit status.

    `elastic` is the folder of a run that others may join, and `joins` the record in such a one.
    """
    if ranks < 1 or ranks % nodes:
        raise StudyError(f"{ranks} ranks cannot be shared among {nodes} nodes")
    program, options, environment = _torchrun(ranks, nodes, elastic, joins)
    is_alone = ranks == 1 and not (command[0].startswith("-") or elastic or joins)
    if is_alone:  # torchrun would take seconds to start.
        program, options, environment = [sys.executable, "-u"], [], environment | _ALONE
    environment |= variables
    with ExitStack() as stack:
        outputs = [] if quiet else [sys.stdout.fileno()]
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            outputs.append(stack.enter_context(log.open("wb")).fileno())
        if device == "cuda" and nodes == 1:
            count = max(1, min(ranks, gpus.most_for_one_job()))  # With fewer, ranks share them.
            environment |= gpus.environment_for(stack.enter_context(gpus.lease(count)))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="everyrank-job-"))
        own = {"EVERYRANK_LAUNCHER": str(os.getpid()), restarts.VARIABLE: folder}
        environment = {name: value for name, value in environment.items() if name not in own}
        own = own if nodes == 1 else {}  # Other nodes see neither this process nor this folder.
        sys.stdout.flush()
        shown = ["python" if is_alone else "torchrun", *options, *command]
        _write(outputs, os.fsencode(f"{shlex.join(shown)}\n"))
        limit = restarts.RestartLimit(notes := restarts.JobNotes(Path(folder)))
        while True:
            may_fork = is_alone and device == "cpu"
            forked = forking.fork(command, environment, folder) if may_fork else None
            child = forked or _start([*program, *options, *command], environment | own)
            # Slurm signals the ranks itself, and srun answers SIGTERM by killing them at once.
            # Snakemake, which passes a log, cannot stop its jobs once it has been killed.
            status, was_stopped = _supervise(child, outputs, nodes == 1, ends_with_parent=bool(log))
            if status >= 0:
                return status
            try:
                if was_stopped or not is_alone:
                    raise TrainingError(f"the job was killed by {signal.Signals(-status).name}")
                limit.count(cause := restarts.killed(0, status))
            except TrainingError as error:
                _write(outputs, f"error: {error}\n".encode())
                return 128 - status
            _write(outputs, f"{notes.note_restart(cause)}\n".encode())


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
) -> tuple[int, bool]:
    """Return the child's status, and whether this process was told to stop."""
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
        return child.wait(), once.locked()


def _write(outputs: list[int], line: bytes) -> None:
    for output in list(outputs):
        try:
            os.write(output, line)
        except OSError as error:
            # A closed terminal or a full disk must not end a run that can still checkpoint.
            outputs[:] = [other for other in outputs if other != output]
            _write(outputs, f"warning: output is lost from here on: {error.strerror}\n".encode())
