"""The sink that the manual shows, taken from its page, as a third broker for the shared tests."""

import json
import sqlite3
from contextlib import closing

import gpool

from ..test_manual import blocks_of
from .brokers import Broker, Seen

SINK = blocks_of("docs/relay-sinks.md")[0][0]
_SHOWN = {"gpool": gpool}
exec(SINK, _SHOWN)


class OwnSink(Broker):
    partitions = 1

    def __init__(self, folder):
        super().__init__()
        self.path = str(folder / "log.db")

    def open(self, **options):
        return _SHOWN["open_table_sink"](self.path, **options)

    def rows(self):
        """Return each record as it is stored: topic, key, value, and the headers as JSON."""
        with closing(sqlite3.connect(self.path, timeout=30)) as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'records'").fetchall():
                return []
            return db.execute("SELECT * FROM records ORDER BY rowid").fetchall()

    def _read(self):
        return [self._seen(*row) for row in self.rows()]

    def _seen(self, topic, key, value, headers):
        headers = {
            name: json.loads(text) if name.startswith("__") else text
            for name, text in json.loads(headers).items()
        }
        topic = topic.removeprefix(f"{self.prefix}.")
        return Seen(topic, json.loads(key or "null"), json.loads(value or "null"), headers)
