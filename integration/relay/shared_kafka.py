"""The one real Kafka broker that tests share, with a listener for each way of reaching it."""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import trustme
from cryptography.hazmat.primitives import serialization

from gpool.testing._server import _free_port

from ..support.kafka_cluster import KafkaCluster, run_kafka
from ..support.proxy import Proxy, run_proxy

_LOGINS = "org.apache.kafka.common.security"
_SETTINGS = {
    # So a topic that appears has been created by the relay, or by the test.
    "auto.create.topics.enable": "false",
    "log.cleaner.backoff.ms": 100,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
    # Whoever logs in as `guest` may do only what a test allows.
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS;User:relay",
    "listener.name.secure.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
    "listener.name.secure.plain.sasl.jaas.config": (
        f'{_LOGINS}.plain.PlainLoginModule required user_relay="s3cret" user_guest="s3cret";'
    ),
    "listener.name.secure.scram-sha-256.sasl.jaas.config": (
        f"{_LOGINS}.scram.ScramLoginModule required;"
    ),
    "ssl.keystore.type": "PEM",
}


class SharedKafka(NamedTuple):
    cluster: KafkaCluster
    proxy: Proxy
    """A client that starts at its port goes through it for everything."""
    secure_port: int
    """This one needs TLS and a login."""
    authority: Path


def _write_certificates(folder):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8  # Java reads no other.
    pem = key.private_bytes(*form, serialization.NoEncryption())
    (folder / "broker.pem").write_bytes(pem + issued.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(folder / "authority.pem")


@contextmanager
def run_shared_kafka(folder):
    _write_certificates(folder)
    behind_proxy, secure = _free_port(), _free_port()
    with run_proxy(f"port={behind_proxy}") as proxy:
        listeners = {
            "PROXIED": ("PLAINTEXT", behind_proxy, proxy.port),
            "SECURE": ("SASL_SSL", secure, secure),
        }
        settings = _SETTINGS | {"ssl.keystore.location": folder / "broker.pem"}
        with run_kafka(1, settings, listeners, scram_users={"relay": "s3cret"}) as cluster:
            yield SharedKafka(cluster, proxy, secure, folder / "authority.pem")
