"""Real NATS servers with JetStream, alone or as a cluster, and a reader that shares no code with
the relay. GPOOL_NATS_SERVER chooses the program."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import nats

from gpool.testing._server import _free_port

_UNPACKED = Path(__file__).parents[2] / ".nats/usr/sbin"


def system_s_program():
    program = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin:{_UNPACKED}")
    assert program, "these tests need nats-server: run scripts/install nats-server"
    return program


class NatsServer:
    def __init__(self, folder, config, program):
        self.port = _free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._monitor_port = _free_port()
        self.name = folder.name
        self.store = folder / "store"
        self.process = None
        self._folder = folder
        self.config = config
        self.program = program or os.environ.get("GPOOL_NATS_SERVER") or system_s_program()

    def start(self):
        self._folder.mkdir(exist_ok=True)
        (self._folder / "config").write_text(
            f'listen: "127.0.0.1:{self.port}"\nserver_name: {self.name}\n'
            f'http: "127.0.0.1:{self._monitor_port}"\n'
            f'jetstream {{ store_dir: "{self.store}" }}\n{self.config}'
        )
        command = [self.program, "--config", "config", "--log", "log"]
        self.process = subprocess.Popen(command, cwd=self._folder)
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            assert self.process.poll() is None, self.log()
            time.sleep(0.01)

    def version(self):
        printed = subprocess.check_output([self.program, "--version"], text=True)
        return f"NATS {printed.split()[-1].removeprefix('v')}"

    def log(self):
        return (self._folder / "log").read_text()

    def last_sequence(self):
        """How far this server's own copy of its one stream goes, whatever the leader says."""
        with (
            suppress(OSError, LookupError),
            closing(HTTPConnection("127.0.0.1", self._monitor_port)) as http,
        ):
            http.request("GET", "/jsz?accounts=true&streams=true")
            [stream] = json.load(http.getresponse())["account_details"][0]["stream_detail"]
            return stream["state"]["last_seq"]
        return 0

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)  # Its threads run on for a moment.

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


@contextmanager
def run_nats(count=1, config="", program=None):
    """Yield a list of servers, which form a cluster if there are several."""
    with tempfile.TemporaryDirectory(prefix="gpool-") as folder:
        servers = [
            NatsServer(Path(folder, f"n{number}"), config, program) for number in range(count)
        ]
        if count > 1:
            ports = [_free_port() for _ in servers]
            routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
            for server, port in zip(servers, ports, strict=True):
                listen = f'listen: "127.0.0.1:{port}"'
                server.config += f"\ncluster {{ name: test, {listen}, routes: [{routes}] }}"
        try:
            for server in servers:
                server.start()
            yield servers
        finally:
            for server in servers:
                server.kill()


def with_jetstream(urls, job, timeout=5, **options):
    """Return `await job(jetstream)`, on a connection of its own. This blocks."""

    async def main():
        async def ignore(error):
            pass

        client = await nats.connect(urls, error_cb=ignore, reconnect_time_wait=0.1, **options)
        try:
            return await job(client.jetstream(timeout=timeout))
        finally:
            await client.close()

    return asyncio.run(main())


async def messages(jetstream, stream):
    """Yield the stream's messages, up to the one that is its last now.

    The server pushes them. In a cluster a new consumer may live on another server, and a pull
    finds "no responders" until the client's own server has heard of it.
    """
    state = (await jetstream.stream_info(stream)).state
    if not state.messages:
        return
    config = nats.js.api.ConsumerConfig(ack_policy="none", mem_storage=True)
    subscription = await jetstream.subscribe("", stream=stream, config=config)
    while True:
        yield (message := await subscription.next_msg(timeout=20))
        if message.metadata.sequence.stream >= state.last_seq:
            return
