"""Debezium in a Java process: as its embedded engine, or as a connector in Kafka Connect."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from gpool.testing._server import _free_port

from ...support.java import DEBEZIUM_VERSION, KAFKA_VERSION, SMALL, java

_CONNECTOR_JARS = [
    f"io.debezium:debezium-connector-postgres:{DEBEZIUM_VERSION}",
    f"org.apache.kafka:connect-runtime:{KAFKA_VERSION}",
    f"org.apache.kafka:connect-json:{KAFKA_VERSION}",
]
_ENGINE_JARS = [*_CONNECTOR_JARS, f"io.debezium:debezium-embedded:{DEBEZIUM_VERSION}"]

# Those that the manual names, under which values are readable and lose nothing.
SETTINGS = {
    "key.converter.schemas.enable": "false",
    "value.converter.schemas.enable": "false",
    "value.converter.replace.null.with.default": "false",
    "decimal.handling.mode": "string",
    "time.precision.mode": "isostring",
    "interval.handling.mode": "string",
    "include.unknown.datatypes": "true",
    "skipped.operations": "none",
}
_CONNECTOR = {
    "name": "comparison",
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "plugin.name": "pgoutput",
    "publication.autocreate.mode": "disabled",
    "header.converter.schemas.enable": "false",
}
_JSON = {
    "key.converter": "org.apache.kafka.connect.json.JsonConverter",
    "value.converter": "org.apache.kafka.connect.json.JsonConverter",
}


def version():
    return DEBEZIUM_VERSION


def _settings_for(dsn):
    parts = conninfo_to_dict(dsn)
    database = {f"database.{name}": parts[name] for name in ("port", "user", "dbname")}
    return _CONNECTOR | SETTINGS | database | {"database.hostname": parts["host"]}


@contextmanager
def _run(command, settings, **pipes):
    """Yield a process, whose folder has `settings` as `properties`, and what to do if it stops."""
    with tempfile.TemporaryDirectory(prefix="gpool-") as folder:
        log = Path(folder, "log")
        Path(folder, "properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

        def give_up():
            sys.exit(f"Debezium has stopped. Its log ends:\n{log.read_text()[-4000:]}")

        with (
            log.open("w") as errors,
            subprocess.Popen(command, cwd=folder, stderr=errors, **pipes) as process,
        ):
            try:
                yield process, give_up
            finally:
                process.kill()


@contextmanager
def run_debezium(dsn, mode, settings, tuning=SMALL):
    """Yield a function that returns the next line which `Engine.java` prints."""
    storage = {"offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore"}
    program = Path(__file__).with_name("Engine.java")
    command = java(_ENGINE_JARS, program, "properties", mode, tuning=tuning)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with _run(command, _settings_for(dsn) | storage | settings, **pipes) as (process, give_up):
        yield lambda: (process.stdout.readline() or give_up()).removesuffix("\n")


class Connect:
    """A worker of Kafka Connect, which is steered through its REST interface."""

    def __init__(self, port, process, give_up):
        self._port, self._process, self._give_up = port, process, give_up

    def _ask(self, method, path, body=None):
        with closing(HTTPConnection("127.0.0.1", self._port)) as http:
            http.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
            response = http.getresponse()
            return response.status, response.read().decode()

    def wait_until_ready(self):
        while self._process.poll() is None:
            with suppress(OSError):
                if self._ask("GET", "/health")[0] == 200:
                    return
            time.sleep(0.2)
        self._give_up()

    @contextmanager
    def connector(self, dsn, settings):
        """Run Debezium's connector for the block. Yield a function that exits if it has failed."""
        settings = _settings_for(dsn) | _JSON | settings
        path = f"/connectors/{settings['name']}"
        status, text = self._ask("PUT", f"{path}/config", settings)
        assert status == 201, text
        yield lambda: "FAILED" in self._ask("GET", f"{path}/status")[1] and self._give_up()
        self._ask("DELETE", path)


@contextmanager
def run_connect(servers, settings, tuning=SMALL):
    port = _free_port()
    settings = (
        _JSON
        | settings
        | {
            "bootstrap.servers": servers,
            "listeners": f"http://127.0.0.1:{port}",
            "offset.storage.file.filename": "offsets",
            "plugin.discovery": "service_load",
        }
    )
    program = "org.apache.kafka.connect.cli.ConnectStandalone"
    with _run(java(_CONNECTOR_JARS, program, "properties", tuning=tuning), settings) as started:
        connect = Connect(port, *started)
        connect.wait_until_ready()
        yield connect
