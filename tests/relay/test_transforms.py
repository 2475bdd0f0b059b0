"""What transforms may return, and the schemas that their results get."""

import copy
import json

import pytest

from gpool import InvalidConfigError
from gpool.cdc import Column, Event, Op
from gpool.relay import mask, outbox, skip
from gpool.relay._connect import ConnectFormat
from gpool.relay._envelope import Envelopes
from gpool.relay._format import TableFormat
from gpool.relay._transforms import Pipeline, read_transforms

COLUMNS = [
    Column("id", 23, -1, True, in_primary_key=True),
    Column("price", 1700, (10 << 16 | 2) + 4, False),
    Column("day", 1082, -1, False),
    Column("count", 21, -1, False),
]
ROW = {"id": "1", "price": "12.50", "day": "1970-01-08", "count": None}
EVENT = Event(Op.INSERT, schema="public", table="t", columns=COLUMNS, after=ROW, xid=7)
DECIMAL, DATE = "org.apache.kafka.connect.data.Decimal", "io.debezium.time.Date"


async def transformed(transform, connect_schemas=False):
    """Return the record as it was, and as it is after the transform."""
    pipeline = await Pipeline.prepare(read_transforms([transform]), None, "shop", connect_schemas)
    form = ConnectFormat if connect_schemas else TableFormat
    [record] = Envelopes("shop", "db", form).records(EVENT)
    [(result, _)] = pipeline.apply(EVENT, [(record, "")])
    return record, result


async def waits(record):
    return record


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda r: r.replace(topic="elsewhere.items"), InvalidConfigError, "must begin with"),
        (lambda r: r.replace(topic="shops.items"), InvalidConfigError, "must begin with"),
        (lambda r: r.replace(topic="shop.a b"), InvalidConfigError, "ASCII letters"),
        (lambda r: r.replace(topic="shop." + "a" * 245), InvalidConfigError, "up to 249"),
        (lambda r: r.replace(topic="shop.progress"), InvalidConfigError, "relay's own"),
        (lambda r: r.replace(topic="shop.heartbeat"), InvalidConfigError, "relay's own"),
        (lambda r: r.replace(headers={"a": "b\r\nc: d"}), InvalidConfigError, "control character"),
        (lambda r: r.replace(headers={"a": "b "}), InvalidConfigError, "no space"),
        (lambda r: r.replace(headers={"a": 1}), InvalidConfigError, "must be a str"),
        (lambda r: r.replace(headers={"a:": "b"}), InvalidConfigError, "header's name"),
        (lambda r: r.replace(value={1, 2}), TypeError, "not JSON serializable"),
        (lambda r: r.replace(value=float("nan")), ValueError, "not JSON compliant"),
        (lambda r: r.value, TypeError, "returned a dict"),
        (lambda r: mask("items", "note")(r), TypeError, "in `transforms` itself"),
        (waits, InvalidConfigError, "not async"),
    ],
)
async def test_what_a_transform_may_not_do(transform, error, message):
    with pytest.raises(error, match=message):
        await transformed(transform)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: skip(), "one or more"),
        (lambda: skip("x"), "'t' .truncate."),
        (lambda: skip(["t", "d"]), "argument of its own"),
        (lambda: mask("users"), "one or more of its columns"),
        (lambda: mask("users", ["a", "b"]), "column name must be"),
        (lambda: outbox(None), "as a table"),
        (lambda: read_transforms(skip("t")), "must be a list"),
    ],
)
def test_a_mistake_is_refused_at_once(mistake, message):
    with pytest.raises(InvalidConfigError, match=message):
        mistake()


def types(schema):
    return {field["field"]: field.get("name", field["type"]) for field in schema["fields"]}


async def test_a_record_that_is_only_copied_keeps_its_schema():
    was, now = await transformed(copy.deepcopy, connect_schemas=True)
    assert (now.key, json.loads(now.value)) == (was.key, json.loads(was.value))


async def test_a_logical_type_goes_with_its_value_and_not_with_its_field():
    def rearrange(record):
        row = record.value["after"]
        moved = {"cost": row["price"], "days": [row["day"], None], "price": "free", "id": 2**40}
        return record.replace(key=row["day"], value=row | moved | {"extra": {"a": [1, 0.5]}})

    _, record = await transformed(rearrange, connect_schemas=True)
    key, value = json.loads(record.key), json.loads(record.value)
    assert (key["schema"]["name"], key["payload"]) == (DATE, 7)
    assert value["schema"]["name"] == "shop.public.t.Value"
    assert types(value["schema"]) == {
        "id": "int64",
        "price": "string",
        "day": DATE,
        "count": "int16",
        "cost": DECIMAL,
        "days": "array",
        "extra": "struct",
    }
    *_, days, extra = value["schema"]["fields"]
    assert (days["items"]["name"], extra["fields"][0]["items"]["type"]) == (DATE, "double")


@pytest.mark.parametrize(
    ("value", "message"),
    [([1, "a"], "one type"), (2**63, "64 bits"), ({1: 2}, "must be strings"), ({1}, "a set")],
)
async def test_data_that_no_schema_describes_is_refused(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        await transformed(lambda record: record.replace(value=value), connect_schemas=True)
