"""What a server is not needed for. `integration/relay/samples.py` has a value of each type."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpool.cdc import Column, Event, Op, Position
from gpool.relay._envelope import Envelopes
from gpool.relay._nats_headers import _escaped
from gpool.relay._values import UNAVAILABLE, encoder

INT, TEXT, MONEY, TIMESTAMPTZ, TEXT_ARRAY, CUSTOM = 23, 25, 790, 1184, 1009, 99_999
COLUMNS = [Column("id", TEXT, -1, True, in_primary_key=True), Column("n", INT, -1, False)]


def records(op, envelopes=None, columns=COLUMNS, **fields):
    event = Event(op, schema="public", table="t", columns=columns, **{"xid": 7} | fields)
    return (envelopes or Envelopes("shop", "db")).records(event)


def encoded(oid, text, type_name=""):
    return json.loads(encoder(Column("c", oid, -1, False, type_name))(text))


def test_each_transaction_of_a_batch_has_its_own_source():
    envelopes, found = Envelopes("shop", "db"), []
    for xid, second, index in [(7, 1, 1), (7, 1, 2), (8, 2, 1)]:
        committed = datetime(1970, 1, 1, 0, 0, second, 5, UTC)
        fields = {"xid": xid, "commit_time": committed, "position": Position(xid * 10, index)}
        [record] = records(Op.INSERT, envelopes, after={"id": "a", "n": "1"}, **fields)
        source = json.loads(record.value)["source"]
        found.append([source[name] for name in ("txId", "ts_us", "lsn", "sequence")])
    assert found == [
        [7, 1_000_005, 70, '["70","1"]'],
        [7, 1_000_005, 70, '["70","2"]'],
        [8, 2_000_005, 80, '["80","1"]'],
    ]


def test_a_value_that_was_not_sent_is_neither_null_nor_invented():
    [update] = records(Op.UPDATE, after={"id": "a"})
    assert json.loads(update.value)["after"] == {"id": "a", "n": UNAVAILABLE}
    delete, tombstone = records(Op.DELETE, before={"id": "a"})
    assert json.loads(delete.value)["before"] == {"id": "a"}
    assert (tombstone.key, tombstone.value) == (delete.key, None)


def test_a_table_s_new_columns_replace_those_that_were_cached():
    envelopes = Envelopes("shop", "db")
    for oid, expected in [(INT, 1), (TEXT, "1")]:
        [record] = records(Op.INSERT, envelopes, [Column("n", oid, -1, False)], after={"n": "1"})
        assert json.loads(record.value)["after"] == {"n": expected}


@given(st.text(st.characters() | st.sampled_from('\\"u\udc80')) | st.just("Nats-Rollup: all"))
def test_any_text_survives_in_a_value_a_key_and_a_header(text):
    text = json.loads(json.dumps(text))  # Two halves of a surrogate pair would be joined.
    [record] = records(Op.INSERT, after={"id": text, "n": None})
    assert json.loads(record.value.decode())["after"] == {"id": text, "n": None}
    header = _escaped(record.key)
    assert json.loads(record.key.decode()) == json.loads(header) == {"id": text}
    assert header.isascii() and not any(bad in header for bad in ("\r", "\n", "Nats-"))


@given(st.lists(st.none() | st.text()))
def test_any_array_of_text_survives(values):
    def element(value):
        if value is None:
            return "NULL"
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'

    assert encoded(TEXT_ARRAY, "{" + ",".join(map(element, values)) + "}") == values


@pytest.mark.parametrize(
    ("oid", "type_name", "text", "expected"),
    [
        (MONEY, "", "1.234,50 €", "1.234,50 €"),
        (TIMESTAMPTZ, "", "2024-02-03 04:05:06.123456+00", "2024-02-03T04:05:06.123456Z"),
        (TIMESTAMPTZ, "", "12024-02-03 04:05:06.12345+00", "+12024-02-03T04:05:06.123450Z"),
        (TIMESTAMPTZ, "", "2024-02-03 04:05:06.123456+02", "2024-02-03 04:05:06.123456+02"),
        (CUSTOM, "mine.hstore", "(1,2)", "(1,2)"),
        (CUSTOM, "public.geometry(Point,4326)[]", "{01AB:01CD}", ["01AB", "01CD"]),
        (CUSTOM, "", "{1,2}", "{1,2}"),
    ],
)
def test_unusual_text_loses_nothing(oid, type_name, text, expected):
    assert encoded(oid, text, type_name) == expected
