"""Apache Kafka's own broker, alone or as a cluster, in KRaft mode on loopback."""

import base64
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

from gpool.testing._server import _free_port

from .java import KAFKA_VERSION, SMALL, java

_JARS = [f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}"]
# Kafka's defaults suit a large cluster, which takes its time to give a broker up for dead.
_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAIN",
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    "group.initial.rebalance.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 2**22,
    "log.index.size.max.bytes": 2**16,
    "num.partitions": 4,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
}


class KafkaBroker:
    def __init__(self, folder, number, tuning):
        self.number = number
        self.port, self.controller_port = _free_port(), _free_port()
        self.folder = folder
        self.store = folder / "store"
        self.process = None
        self._tuning = tuning

    def configure(self, settings, listeners):
        """Each of `listeners` is a name, with a protocol, a port, and the port to tell clients."""
        listeners = listeners | {
            "PLAIN": ("PLAINTEXT", self.port, self.port),
            "CONTROLLER": ("PLAINTEXT", self.controller_port, self.controller_port),
        }

        def each(form):
            return ",".join(form.format(name, *parts) for name, parts in listeners.items())

        settings = settings | {
            "node.id": self.number,
            "log.dirs": self.store,
            "listener.security.protocol.map": each("{0}:{1}"),
            "listeners": each("{0}://127.0.0.1:{2}"),
            "advertised.listeners": each("{0}://127.0.0.1:{3}"),
        }
        self.folder.mkdir()
        (self.folder / "config").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    def launch(self, *arguments):
        with (self.folder / "log").open("a") as log:
            command = java(_JARS, *arguments, tuning=self._tuning)
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def start(self):
        """This does not wait, since a broker of a cluster needs the others."""
        self.launch("kafka.Kafka", "config")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def log(self):
        return (self.folder / "log").read_text()[-4000:]


class KafkaCluster:
    def __init__(self, brokers):
        self.brokers = brokers
        self.servers = ",".join(f"127.0.0.1:{broker.port}" for broker in brokers)

    def admin(self):
        config = {"bootstrap.servers": self.servers, "reconnect.backoff.max.ms": 200}
        return AdminClient(config | {"log_level": 0, "allow.auto.create.topics": False})

    def create_topic(self, name, partitions=-1, **settings):
        """A setting has `_` for each dot of its name."""
        config = {key.replace("_", "."): str(value) for key, value in settings.items()}
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, config=config)])[name].result()
        self._until(lambda: name in admin.list_topics(timeout=5).topics)

    def delete_topic(self, name):
        admin = self.admin()
        admin.delete_topics([name])[name].result()
        self._until(lambda: name not in admin.list_topics(timeout=5).topics)

    def wait_until_whole(self):
        """Return when every broker is up, and holds all that its partitions' leaders do."""

        def is_whole():
            cluster = admin.list_topics(timeout=2)
            partitions = [p for topic in cluster.topics.values() for p in topic.partitions.values()]
            in_step = all(p.leader >= 0 and {*p.isrs} == {*p.replicas} for p in partitions)
            return in_step and len(cluster.brokers) == len(self.brokers)

        admin = self.admin()
        self._until(is_whole)

    def _until(self, condition):
        deadline = time.monotonic() + 170
        while True:
            with suppress(KafkaException):
                if condition():
                    return
            for broker in self.brokers:
                assert broker.process.poll() is None and time.monotonic() < deadline, broker.log()
            time.sleep(0.1)


@contextmanager
def run_kafka(count=1, settings=None, listeners=None, scram_users=None, tuning=SMALL):
    """Yield a cluster that keeps each partition on every one of its brokers."""
    with tempfile.TemporaryDirectory(prefix="gpool-") as folder:
        brokers = [KafkaBroker(Path(folder, f"k{n}"), n, tuning) for n in range(count)]
        voters = ",".join(f"{each.number}@127.0.0.1:{each.controller_port}" for each in brokers)
        replication = {
            "controller.quorum.voters": voters,
            "default.replication.factor": count,
            "min.insync.replicas": count // 2 + 1,
            "offsets.topic.replication.factor": count,
            "transaction.state.log.min.isr": count // 2 + 1,
            "transaction.state.log.replication.factor": count,
        }
        cluster_id = base64.urlsafe_b64encode(b"g" + os.urandom(15)).decode().rstrip("=")
        options = ["--config=config", f"--cluster-id={cluster_id}"]
        for name, password in (scram_users or {}).items():
            options.append(f"--add-scram=SCRAM-SHA-256=[name={name},password={password}]")
        try:
            for broker in brokers:
                broker.configure(_SETTINGS | replication | (settings or {}), listeners or {})
                broker.launch("kafka.tools.StorageTool", "format", *options)
            for broker in brokers:
                assert broker.process.wait() == 0, broker.log()
                broker.start()
            cluster = KafkaCluster(brokers)
            cluster.wait_until_whole()
            yield cluster
        finally:
            for broker in brokers:
                broker.kill()
