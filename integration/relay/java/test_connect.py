"""`connect_schemas`, put to Connect's `JsonConverter` and to Debezium itself."""

import json
import subprocess
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from gpool.relay import outbox

from ...support.java import DEBEZIUM_VERSION, java
from .. import samples
from ..debezium.engine import run_debezium
from ..helpers import relaying
from ..test_transforms import OUTBOX, emit

DEBEZIUM = [
    f"io.debezium:debezium-{name}:{DEBEZIUM_VERSION}" for name in ("embedded", "connector-postgres")
]


class Read(NamedTuple):
    written: Any
    key: Any
    value: Any
    extracted: Any


def parse(text):
    return json.loads(text or "null", parse_float=Decimal)


def read_by_connect(broker):
    """Return each record under its topic, as it was written and as Connect has understood it."""
    rows = [(topic.encode(), key or b"", value or b"") for topic, key, value, _ in broker.rows()]
    given = b"".join(b"\t".join(row) + b"\n" for row in rows)
    command = java(DEBEZIUM, Path(__file__).with_name("Connect.java"))
    lines, found = subprocess.check_output(command, input=given).splitlines(), {}
    for (topic, _, value), line in zip(rows, lines, strict=True):
        read = Read(parse(value), *map(parse, line.split(b"\t")))
        found.setdefault(topic.decode().removeprefix(f"{broker.prefix}."), []).append(read)
    return found


def payload(data):
    return data["payload"] if isinstance(data, dict) else data


async def test_connect_reads_every_record_and_extracts_each_row(source, own_sink):
    source.sql(f"{samples.TYPES}; {samples.TABLE}; {samples.LARGE_TABLE}; {OUTBOX}")
    source.sql(samples.INSERT, 1, *samples.LITERALS)
    source.sql("CREATE TABLE prices (id int PRIMARY KEY, price numeric(10, 2))")
    source.sql("INSERT INTO prices VALUES (1, -1.28)")
    emit(source, 1)

    def rename(record):
        if record.table == "prices" and record.op == "r":
            row = record.value["after"]
            row["cost"], row["tags"] = row.pop("price"), ["a", None]
        return record

    options = {
        "subscriber": {"schema_changes": True, "messages": True},
        "transforms": [rename, outbox("outbox")],
    }
    async with relaying(source, own_sink, connect_schemas=True, **options):
        source.sql(f"{samples.LARGE_INSERT}; UPDATE large SET small = 2")
        source.sql("""
            INSERT INTO items VALUES (1, 'a'); UPDATE items SET note = NULL;
            UPDATE items SET id = 2; DELETE FROM items; TRUNCATE items;
            ALTER TABLE items RENAME note TO text;
            SELECT pg_logical_emit_message(true, 'mail', 'hi')
        """)
    found = read_by_connect(own_sink)

    # The converter turns a value of the wrong type into 0 or null, so compare what it has read.
    row = found["public.samples"][-1]
    decimals = {"c12": Decimal("12.50"), "c17": Decimal("-1234.50")}
    assert row.extracted["payload"] == row.written["payload"]["after"] | decimals
    update = found["public.large"][-1]
    assert update.extracted["payload"] == update.written["payload"]["after"]
    assert update.extracted["payload"]["c2"] == samples.UNAVAILABLE

    items = found["public.items"]
    assert [(payload(r.key), payload(r.extracted)) for r in items[1:-1]] == [
        (None, "dropped"),
        ({"id": 1}, {"id": 1, "note": "a"}),
        ({"id": 1}, {"id": 1, "note": None}),
        ({"id": 1}, None),
        ({"id": 1}, "dropped"),
        ({"id": 2}, {"id": 2, "note": None}),
        ({"id": 2}, None),
        ({"id": 2}, "dropped"),
        (None, "dropped"),
    ]
    assert items[-1].extracted["payload"]["change"]["renamed_columns"] == {"note": "text"}
    [mail] = [read for read in found["message"] if payload(read.key) == {"prefix": "mail"}]
    assert mail.extracted["payload"]["message"] == {"prefix": "mail", "content": "aGk="}
    price = found["public.prices"][-1].extracted["payload"]
    assert price == {"id": 1, "cost": Decimal("-1.28"), "tags": ["a", None]}
    [event] = found["outbox.event.Order"]
    assert (payload(event.key), payload(event.value)) == ("7", '{"n": 1}')
    assert event.value["schema"]["name"] == "io.debezium.data.Json"


def columns(value):
    """Return each column's type and value. Only Debezium knows which columns are NOT NULL."""

    def essence(schema):
        kept = {k: v for k, v in schema.items() if k not in ("optional", "doc")}
        return kept | ({"items": essence(kept["items"])} if "items" in kept else {})

    [row] = [field for field in value["schema"]["fields"] if field["field"] == "after"]
    after = value["payload"]["after"]
    return {field["field"]: (essence(field), after[field["field"]]) for field in row["fields"]}


async def test_types_and_values_are_debezium_s_except_where_the_manual_says(source, own_sink):
    source.sql(f"{samples.TYPES}; {samples.TABLE}")
    source.sql(samples.INSERT, 1, *samples.LITERALS)
    async with relaying(source, own_sink, connect_schemas=True):
        source.sql(samples.INSERT, 2, *samples.LITERALS)
        settings = {
            "topic.prefix": own_sink.prefix,
            "slot.name": f"{source.slot}_theirs",
            "publication.name": "pub",
            "key.converter.schemas.enable": "true",
            "value.converter.schemas.enable": "true",
            "decimal.handling.mode": "precise",
            "time.precision.mode": "adaptive",
        }
        with run_debezium(source.dsn, "print", settings) as read_line:
            _, their_key, their_value, *_ = read_line().split("\t")
    [(our_key, our_value)] = [(k, v) for _, k, v, _ in own_sink.rows() if b'"op":"r"' in v]
    assert our_key.decode() == their_key
    ours, theirs = json.loads(our_value), json.loads(their_value)
    assert ours["schema"]["name"] == theirs["schema"]["name"]
    ours, theirs = columns(ours), columns(theirs)
    different = [
        (type, literal)
        for number, (type, literal, _) in enumerate(samples.SAMPLES)
        if ours[f"c{number}"] != theirs[f"c{number}"]
    ]
    not_numbers = [each[:2] for each in samples.SAMPLES if "NaN" in each[1] or "Inf" in each[1]]
    enums = [each[:2] for each in samples.SAMPLES if each[0].startswith("mood")]
    before_christ = [each[:2] for each in samples.SAMPLES if each[0] == "date" and "BC" in each[1]]
    our_own = [each[:2] for each in samples.OUR_OWN if each[0] != "time"]
    last_zero = [("numeric[]", "{1.10}")]
    assert sorted(different) == sorted(not_numbers + enums + before_christ + our_own + last_zero)
