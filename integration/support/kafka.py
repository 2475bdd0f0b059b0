"""librdkafka's mock of a Kafka cluster, whose controls confluent-kafka does not wrap.

The mock speaks the real protocol, but it fences nobody and shows aborted records to everyone.
"""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import confluent_kafka

# The keys of the requests that tests make fail.
PRODUCE, INIT_PRODUCER_ID, ADD_PARTITIONS_TO_TXN, END_TXN = 0, 22, 24, 26


def _librdkafka():
    package = Path(confluent_kafka.__file__).parent
    found = [
        *package.parent.glob("confluent_kafka.libs/librdkafka*"),
        *package.glob(".dylibs/librdkafka*"),
    ]
    library = ctypes.CDLL(str(found[0]))
    for name in ("conf_new", "new", "mock_cluster_new"):
        getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


class MockKafka:
    def __init__(self, library, cluster):
        self._library, self._cluster = library, cluster
        self.servers = library.rd_kafka_mock_cluster_bootstraps(cluster).decode()

    def fail_next(self, request, *codes):
        errors = (ctypes.c_int * len(codes))(*codes)
        self._library.rd_kafka_mock_push_request_errors_array(
            self._cluster, ctypes.c_int16(request), ctypes.c_size_t(len(codes)), errors
        )

    def stop(self):
        self._library.rd_kafka_mock_broker_set_down(self._cluster, 1)

    def start(self):
        self._library.rd_kafka_mock_broker_set_up(self._cluster, 1)

    def slow_down(self, milliseconds):
        self._library.rd_kafka_mock_broker_set_rtt(self._cluster, 1, milliseconds)


@contextmanager
def run_mock_kafka():
    """Yield a cluster of one broker, which listens on loopback."""
    library = _librdkafka()
    config = ctypes.c_void_p(library.rd_kafka_conf_new())
    library.rd_kafka_conf_set(config, b"log_level", b"3", None, ctypes.c_size_t(0))
    owner = ctypes.c_void_p(library.rd_kafka_new(0, config, None, ctypes.c_size_t(0)))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(owner, 1))
    try:
        yield MockKafka(library, cluster)
    finally:
        library.rd_kafka_mock_cluster_destroy(cluster)
        library.rd_kafka_destroy(owner)
