"""Connect's types. `integration/relay/java` puts a value of each to Connect's own classes."""

import base64
import json
from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpool.cdc import Column, Event, Op
from gpool.relay._connect import ConnectFormat
from gpool.relay._envelope import Envelopes
from gpool.relay._values import UNAVAILABLE

INT, MONEY, DOUBLE, DATE, TIME, TIMESTAMP, NUMERIC = 23, 790, 701, 1082, 1083, 1114, 1700
POINT, SMALLINT_ARRAY, INT_ARRAY, DOUBLE_ARRAY = 600, 1005, 1007, 1022


def records(oid, modifier=-1, op=Op.INSERT, *, is_key=False, **rows):
    columns = [
        Column("c", oid, modifier, is_key, in_primary_key=is_key),
        Column("n", INT, -1, False),
    ]
    event = Event(op, schema="public", table="t", columns=columns, xid=7, **rows)
    return Envelopes("shop", "db", ConnectFormat).records(event)


def column_of(record, row="after"):
    """Return the schema and the value of the column `c`."""
    value = json.loads(record.value)
    [schema] = [field for field in value["schema"]["fields"] if field["field"] == row]
    return schema["fields"][0], value["payload"][row]["c"]


def written(oid, text, modifier=-1):
    return column_of(*records(oid, modifier, after={"c": text, "n": "1"}))


def unscaled(text):
    return int.from_bytes(base64.b64decode(text), signed=True)


@given(st.integers(), st.integers(-5, 20))
def test_a_decimal_keeps_every_digit(digits, scale):
    text = f"{Decimal(f'{digits}e{-scale}'):f}"
    schema, value = written(NUMERIC, text, (1000 << 16 | scale & 0x7FF) + 4)
    assert (schema["parameters"]["scale"], unscaled(value)) == (str(scale), digits)
    _, value = written(NUMERIC, text)
    assert Decimal(f"{unscaled(value['value'])}e{-value['scale']}") == Decimal(text)


def test_a_decimal_may_have_more_digits_than_python_reads_as_an_int():
    assert unscaled(written(NUMERIC, "1" + "0" * 9000)[1]["value"]) == 10**9000


@given(st.datetimes())
def test_dates_and_times_count_from_1970_and_from_midnight(moment):
    since, text = moment - datetime(1970, 1, 1), moment.isoformat(" ")
    text = text.rstrip("0") if "." in text else text
    microseconds = since // timedelta(microseconds=1)
    assert written(DATE, text[:10])[1] == since.days
    assert written(TIMESTAMP, text)[1] == microseconds
    assert written(TIME, text[11:])[1] == microseconds % (86_400 * 10**6)
    assert written(TIMESTAMP, text[:23], 3)[1] == microseconds // 1000


def test_the_day_before_the_year_1_is_in_1_bc():
    assert written(DATE, "0001-12-31 BC")[1] == written(DATE, "0001-01-01")[1] - 1


@pytest.mark.parametrize(
    ("oid", "text"),
    [
        (NUMERIC, "NaN"),
        (DOUBLE, "-Infinity"),
        (DOUBLE_ARRAY, "{1,NaN}"),
        (POINT, "(NaN,1)"),
        (DATE, "infinity"),
        (TIMESTAMP, "294276-12-31 23:59:59"),
        (MONEY, "1.234,50 €"),
        (INT_ARRAY, "{{1},{2}}"),
        (INT_ARRAY, "[0:1]={1,2}"),
    ],
)
def test_a_value_that_does_not_fit_is_a_string_and_is_warned_of(oid, text, caplog):
    assert written(oid, text) == ({"type": "string", "optional": True, "field": "c"}, text)
    assert "'c' of public.t has a value that its type" in caplog.text


def test_both_rows_of_an_update_have_one_type_and_a_key_has_only_its_own():
    rows = {"before": {"c": "NaN", "n": "1"}, "after": {"c": "1.5", "n": "1"}}
    [update] = records(NUMERIC, op=Op.UPDATE, **rows)
    assert [column_of(update, row)[1] for row in rows] == ["NaN", "1.5"]
    delete, _, create = records(NUMERIC, op=Op.UPDATE, is_key=True, **rows)
    [insert] = records(NUMERIC, is_key=True, after=rows["after"])
    assert create.key == insert.key and json.loads(delete.key)["payload"] == {"c": "NaN"}
    assert create.headers == (("__debezium.oldkey", b'{"c":"NaN"}'),)


@pytest.mark.parametrize("oid", [NUMERIC, SMALLINT_ARRAY])
def test_a_placeholder_is_never_read_as_a_number(oid):
    schema, value = column_of(*records(oid, op=Op.UPDATE, after={"n": "1"}))
    assert (schema["type"], value) == ("string", UNAVAILABLE)
