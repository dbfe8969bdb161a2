"""How torchrun's agents agree on the machines of a job's next start.

torch's own c10d rendezvous may make any machine rank 0, and keeps one store over all restarts.
Here the job's first machine leads: it has rank 0, and serves a new store for each start.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import uuid4

from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from everyrank.utils.errors import TrainingError
from everyrank.utils.progress import echo
from everyrank.utils.restarts import JobNotes
from everyrank.utils.storage import Record
from everyrank.workflow.launch.addresses import LOOPBACK

BACKEND = "everyrank"
_ANSWER_WITHIN = timedelta(seconds=30)
_ARRIVE_WITHIN_S = 600
_RETURN_WITHIN_S = 5
_LONGEST_SILENCE_S = 15


def _serve(address: str, port: int = 0) -> TCPStore:
    """By itself, a TCPStore listens on every interface, whatever address it is given."""
    options: Record = {"is_master": True, "wait_for_workers": False, "timeout": _ANSWER_WITHIN}
    if address == LOOPBACK:
        listener = socket.create_server((address, port))
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
    return TCPStore(address, port, **options)


class _Handler(RendezvousHandler):
    """The agent ends with each failure, and a handler has to outlast that."""

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return BACKEND

    @property
    def use_agent_store(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class Leader(_Handler):
    """`nodes` counts the machines that every start needs. Others may come and go."""

    def __init__(self, address: str, port: int, nodes: int, notes: JobNotes) -> None:
        self._address, self._nodes, self._notes = address, nodes, notes
        self._control = _serve(address, port)
        self._control.set("job", notes.folder.name)
        self._control.set("tickets", "")
        self.port, self._served = self._control.port, 0
        self._members: dict[str, Record] = {}
        self._beats: dict[str, tuple[int, float]] = {}
        self.cause: str | None = None
        """Why the last start ended, if a rank of this machine was the cause."""

    @property
    def has_joiners(self) -> bool:
        return len(self._members) >= self._nodes

    def _tickets(self) -> list[Record]:
        return list(map(json.loads, self._control.get("tickets").splitlines()[self._served :]))

    def _wait_for_members(self) -> dict[str, Record]:
        began = time.monotonic()
        while True:
            tickets, waited = self._tickets(), time.monotonic() - began
            here = {t["name"]: t for t in tickets if not self._control.check([f"left/{t['name']}"])}
            late = [
                n for n in self._members.keys() - here if not self._control.check([f"left/{n}"])
            ]
            lacking = self._nodes - 1 - sum(bool(ticket["node"]) for ticket in here.values())
            if not lacking and (not late or waited > _RETURN_WITHIN_S):
                self._served += len(tickets)
                return dict(sorted(here.items(), key=lambda pair: pair[1]["node"] or self._nodes))
            if waited > _ARRIVE_WITHIN_S:
                raise TrainingError(f"{lacking} of the job's nodes have not come. See their logs.")
            time.sleep(0.05)

    def next_rendezvous(self) -> RendezvousInfo:
        start, before = self._control.add("start", 1), self._members
        self._members, self._beats = self._wait_for_members(), {}
        self._notes.set_stop(False)
        if start > 1:
            causes = [self.cause] if self.cause else []
            causes += [f"{t['ranks']} left" for n, t in before.items() if n not in self._members]
            causes += [f"{t['ranks']} joined" for n, t in self._members.items() if n not in before]
            echo(self._notes.note_restart("; ".join(causes) or "a rank was lost or told to stop"))
        store, size, self.cause = _serve(self._address), len(self._members) + 1, None
        for number, ticket in enumerate(self._members.values(), 1):
            self._control.set(
                f"answer/{ticket['id']}", json.dumps([start, number, size, store.port])
            )
        return RendezvousInfo(store, 0, size, RendezvousStoreInfo(self._address, store.port))

    def num_nodes_waiting(self) -> int:
        """With more than 0, the agent restarts its ranks, and gives them only 30 s to save."""
        if any(ticket["name"] not in self._members for ticket in self._tickets()):
            self._notes.set_stop(True)
        now = time.monotonic()
        for key in (f"beats/{ticket['id']}" for ticket in self._members.values()):
            beats = self._control.add(key, 0)
            if key not in self._beats or self._beats[key][0] != beats:
                self._beats[key] = (beats, now)
        return sum(now - heard > _LONGEST_SILENCE_S for _, heard in self._beats.values())


class JobHasEnded(Exception):
    """The leader no longer answers."""


class Follower(_Handler):
    """`node` is its number among the job's own machines, or None if it has joined."""

    def __init__(self, address: str, port: int, node: int | None, ranks: int) -> None:
        self._address = address
        self._control = TCPStore(address, port, timeout=timedelta(seconds=_ARRIVE_WITHIN_S))
        self._control.set_timeout(_ANSWER_WITHIN)
        described = f"{ranks} rank{'s' * (ranks > 1)} on {socket.gethostname()}"
        self._ticket = {"name": uuid4().hex, "node": node, "ranks": described, "id": ""}
        self._start = 0
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        """In a thread, since the agent does nothing else while its ranks stop."""
        try:
            while True:
                self._control.add(f"beats/{self._ticket['id']}", 1)
                time.sleep(1)
        except DistError:
            return  # The agent's next question fails too, and ends this process.

    def _asking(self, question: Callable[[Any], object]) -> object:
        try:
            return question(self._control)
        except DistError as error:
            raise JobHasEnded from error

    def is_of_job(self, job: str) -> bool:
        """Another job may have got the port of one that has ended."""
        return self._asking(lambda control: control.get("job")) == job.encode()

    def leave(self) -> None:
        self._asking(lambda control: control.set(f"left/{self._ticket['name']}", ""))

    def next_rendezvous(self) -> RendezvousInfo:
        self._ticket["id"] = uuid4().hex
        answer = f"answer/{self._ticket['id']}"
        self._asking(lambda control: control.append("tickets", json.dumps(self._ticket) + "\n"))
        while not self._asking(lambda control: control.check([answer])):
            time.sleep(0.05)
        self._start, number, size, port = json.loads(self._control.get(answer))
        store = TCPStore(self._address, port, timeout=_ANSWER_WITHIN)
        return RendezvousInfo(store, number, size, RendezvousStoreInfo(self._address, port))

    def num_nodes_waiting(self) -> int:
        """Ranks of a start that the leader has given up could wait for an hour."""
        return int(self._asking(lambda control: control.add("start", 0)) != self._start)
