"""A consumer's process, for Kafka. It keeps a copy for each partition, as the manual advises, and
prints what it found once it has read all that came before the message `end`."""

import json
import os
import sys
import threading
from collections import Counter, defaultdict
from contextlib import closing, suppress

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from .consumer import Copy
from .workload import TABLES, checksum


class Reader:
    def __init__(self, servers):
        config = {"bootstrap.servers": servers, "group.id": "bank", "log_level": 0}
        config |= {"isolation.level": "read_committed", "auto.offset.reset": "error"}
        config |= {"enable.auto.commit": False, "enable.partition.eof": True}
        self._config = config | {"reconnect.backoff.max.ms": 500}
        self._consumer = Consumer(self._config)
        self.copies = defaultdict(Copy)
        self._ends = {}  # For each partition, the offset at which it last had no more.

    def _find_partitions(self):
        for name, topic in self._consumer.list_topics(timeout=5).topics.items():
            for place in {(name, number) for number in topic.partitions} - self._ends.keys():
                if name.startswith("bank.") and name != "bank.progress":
                    self._ends[place] = -1
                    self._consumer.incremental_assign([TopicPartition(*place, OFFSET_BEGINNING)])

    def _read_for_a_moment(self):
        for message in self._consumer.consume(5000, 0.5):
            place = message.topic(), message.partition()
            if (error := message.error()) is None:
                value = json.loads(message.value() or "null")
                self.copies[place].apply(message.offset(), message.key(), value)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._ends[place] = message.offset()
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                sys.exit(f"{place} has lost records: {error}")

    def read_to_the_end(self):
        while not any(copy.has_ended for copy in self.copies.values()):
            with suppress(KafkaException):
                self._find_partitions()
            self._read_for_a_moment()
        # A commit reaches its partitions one by one, so each is read to its very last record.
        self._find_partitions()
        with closing(Consumer(self._config | {"isolation.level": "read_uncommitted"})) as asker:
            for place in self._ends:
                _, end = asker.get_watermark_offsets(TopicPartition(*place), timeout=60)
                while self._ends[place] < end:
                    self._read_for_a_moment()


def main(servers):
    # Its input is closed if the run itself is killed.
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
    reader = Reader(servers)
    reader.read_to_the_end()
    copies, counts = reader.copies.values(), Counter()
    for (_, partition), copy in reader.copies.items():
        # A truncate goes to every partition, and is counted in the first.
        counts.update({op: n for op, n in copy.counts.items() if op in "cud" or partition == 0})
    checksums = {
        table: checksum(row for copy in copies for row in copy.tables[table].values())
        for table in TABLES
    }
    print(json.dumps([checksums, counts, [v for copy in copies for v in copy.violations][:10]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
