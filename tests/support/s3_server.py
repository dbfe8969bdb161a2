"""SeaweedFS on the loopback address, behind a relay that logs requests and can cut an answer."""

import json
import re
import selectors
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

HOST = "127.0.0.1"
KEY, SECRET = "TESTKEY4FORSEAWEED", "secret/of+the-test-7391"
_PORTS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class _Relay(BaseRequestHandler):
    def handle(self):
        server, client, to_cut = self.server, self.request, False
        with (
            socket.create_connection((HOST, server.store_port)) as store,
            selectors.DefaultSelector() as selector,
            suppress(ConnectionError),
        ):
            selector.register(client, selectors.EVENT_READ, store)
            selector.register(store, selectors.EVENT_READ, client)
            while True:
                for ready, _ in selector.select():
                    if not (data := ready.fileobj.recv(1 << 16)):
                        return
                    if asked := re.match(rb"GET /[\w-]+/([^ ?]+) ", data):
                        server.fetched.append(name := asked[1].decode())
                        to_cut = server.cuts.get(name, 0) > 0
                    elif to_cut and ready.fileobj is store:
                        server.cuts[name] -= 1
                        return client.sendall(data[:-20])
                    ready.data.sendall(data)


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _wait_for(port, process):
    while process.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, port)):
                return
        time.sleep(0.2)
    raise RuntimeError("SeaweedFS has ended; its log is in the test's folder")


@contextmanager
def s3_server(folder):
    """Yield the relay. `fetched` lists the objects asked for, and `cuts` counts down by name."""
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {
        "name": "lab",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user, anyone]}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    command = ["weed", "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3"]
    command += ["-s3.config=users.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        _wait_for(ports["-s3.port"], process)
        relay = stack.enter_context(ThreadingTCPServer((HOST, 0), _Relay, bind_and_activate=False))
        relay.daemon_threads, relay.request_queue_size = True, 128
        relay.server_bind()
        relay.server_activate()
        relay.store_port, relay.fetched, relay.cuts = ports["-s3.port"], [], {}
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        stack.callback(relay.shutdown)
        yield relay
