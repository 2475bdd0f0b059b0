"""What the manual says about Flink, put to Flink's own deserializer."""

import subprocess
from pathlib import Path

from gpool.relay import skip

from ...support.java import java
from ..helpers import relaying

FLINK = [f"org.apache.flink:flink-{name}:2.2.1" for name in ("json", "table-runtime")]
ROW = "ROW<id INT, price DECIMAL(10, 2), paid TIMESTAMP_LTZ(6), made TIMESTAMP_LTZ(6), due STRING>"
ORDERS = """
CREATE TABLE orders (id int PRIMARY KEY, price numeric(10, 2), paid timestamptz, made timestamp,
    due date);
INSERT INTO orders VALUES (1, 12.5, '2024-02-03 04:05:06.7+01', '2024-02-03 04:05:06', '2024-03-01')
"""
CHANGES = """
UPDATE orders SET price = 13; UPDATE orders SET id = 2; DELETE FROM orders;
INSERT INTO orders VALUES (3); TRUNCATE orders; ALTER TABLE orders ADD note text
"""
REST = "2024-02-03T03:05:06.700,2024-02-03T04:05:06,2024-03-01Z"


def read_by_flink(broker, row=ROW):
    values = [value or b"" for topic, _, value, _ in broker.rows() if topic.endswith(".orders")]
    command = java(FLINK, Path(__file__).with_name("Flink.java"), row)
    given = b"".join(value + b"\n" for value in values)
    return subprocess.check_output(command, input=given).decode().splitlines()


async def test_with_the_manual_s_settings_flink_reads_every_record(source, own_sink):
    source.sql(f"{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL")
    options = {"transforms": [skip("t", "s")], "subscriber": {"schema_changes": True}}
    async with relaying(source, own_sink, **options):
        source.sql(CHANGES)
    assert read_by_flink(own_sink) == [
        f"[+I(1,12.50,{REST})]",
        f"[-U(1,12.50,{REST}), +U(1,13.00,{REST})]",
        f"[-D(1,13.00,{REST})]",
        "[]",
        f"[+I(2,13.00,{REST})]",
        f"[-D(2,13.00,{REST})]",
        "[]",
        "[+I(3,null,null,null,null)]",  # Flink never hears that this row was truncated.
    ]
    assert read_by_flink(own_sink, "ROW<due DATE>")[0].startswith("failed")


async def test_without_them_it_fails_at_marks_and_updates(source, own_sink):
    source.sql(ORDERS)
    async with relaying(source, own_sink, subscriber={"schema_changes": True}):
        source.sql("UPDATE orders SET price = 13")
    schema, load, row, update = read_by_flink(own_sink)
    assert schema.startswith('failed: Unknown "op" value "s"')
    assert load.startswith('failed: Unknown "op" value "t"')
    assert row == f"[+I(1,12.50,{REST})]"
    assert update.startswith("failed") and "REPLICA IDENTITY" in update
