"""The user's transforms, `skip` and `outbox`."""

import pytest

from gpool import InvalidConfigError
from gpool.cdc import Op
from gpool.relay import Record, outbox, skip

from . import samples
from .helpers import ITEMS, die_after, inserted, relay, relaying

OUTBOX = """
CREATE TABLE outbox (
    id uuid PRIMARY KEY, aggregatetype text, aggregateid text, type text, payload jsonb
)
"""


def emit(source, number, kind="Order", table="outbox"):
    id = f"00000000-0000-0000-0000-{number:012}"
    source.sql(
        f"INSERT INTO {table} VALUES (%s, %s, '7', 'Placed', %s)", id, kind, f'{{"n": {number}}}'
    )
    return id


async def test_transforms_route_change_and_drop_in_their_order(source, broker):
    def drop_odd(record):
        return None if record.key and record.key["id"] % 2 else record

    def flatten(record):
        if record.op != "c":
            return record
        return Record(f"{broker.prefix}.flat", record.key["id"], record.value["after"])

    def label(record):
        record.headers["from"] = f"{record.op} {record.schema}.{record.table}"
        return record

    async with relaying(source, broker, transforms=[drop_odd, flatten, label]):
        source.insert(1, 4)
        source.sql("DELETE FROM items WHERE id <= 2")
    flat = sorted((r.key, r.value, r.headers) for r in await broker.records("flat"))
    assert flat == [(id, {"id": id, "note": None}, {"from": "c public.items"}) for id in (2, 4)]
    rest = await broker.records(ITEMS)
    assert [(r.op, r.key, r.headers) for r in rest if r.op != "t"] == [
        (op, {"id": 2}, {"from": "d public.items"}) for op in ("d", "tombstone")
    ]
    marks = [(r.partition, r.headers) for r in rest if r.op == "t"]
    assert sorted(marks) == [(p, {"from": "t public.items"}) for p in range(broker.partitions)]


@pytest.mark.parametrize("connect_schemas", [False, True])
async def test_a_transform_that_changes_nothing_changes_nothing(source, own_sink, connect_schemas):
    source.sql(f"{samples.TYPES}; {samples.TABLE}; CREATE TABLE keyed (a float8, b text)")
    source.sql("ALTER TABLE keyed ADD PRIMARY KEY (a, b)")
    source.sql("INSERT INTO keyed VALUES (1e15, %s)", 'é😀 "\\\x1f')
    source.sql(samples.INSERT, 1, *samples.LITERALS)
    for transforms in ([], [lambda record: record]):
        async with relaying(
            source, own_sink, transforms=transforms, connect_schemas=connect_schemas
        ):
            pass
        source.sql("SELECT pg_drop_replication_slot(%s)", source.slot)

    def essence(value):
        return (value["schema"], value["payload"]["after"]) if connect_schemas else value["after"]

    keys = [key for _, key, _, _ in own_sink.rows()]
    values = [essence(record.value) for record in await own_sink.records()]
    assert len(keys) == 10 and keys[:5] == keys[5:] and values[:5] == values[5:]


async def test_each_record_is_stored_once_though_the_transforms_change_between_deaths(
    source, broker
):
    async with relaying(source, broker):
        source.insert(1, 1)
    source.sql("UPDATE items SET id = 2; UPDATE items SET id = 3")

    def keep_tombstones_only(record):
        return None if record.op == "d" and record.value else record

    await die_after(source, broker, 1, run={"transforms": [keep_tombstones_only]})
    await die_after(source, broker, 2)
    async with relaying(source, broker, transforms=[skip("d")]):
        pass
    records = await broker.records(ITEMS)
    stories = [[r.op for r in records if r.key == {"id": id}] for id in (1, 2, 3)]
    assert stories == [["c", "tombstone"], ["c", "d"], ["c"]]


async def test_a_transform_that_raises_stops_the_relay_and_nothing_is_skipped(source, broker):
    async with relaying(source, broker):
        pass
    source.insert(1, 5)

    def fussy(record):
        if record.key == {"id": 3}:
            raise LookupError("not that one")
        return record

    for _ in range(2):
        with pytest.raises(LookupError, match=r"not that one\n.*of public\.items"):
            await relay(source, broker, transforms=[fussy])
    async with relaying(source, broker):
        pass
    assert sorted(inserted(await broker.records())) == [1, 2, 3, 4, 5]


async def test_skip_drops_kinds_of_record_by_letter_word_or_op(source, own_sink):
    source.insert(1, 2)
    transforms = [skip("t", Op.READ), skip("DELETE")]
    async with relaying(source, own_sink, transforms=transforms):
        source.sql("UPDATE items SET note = 'a' WHERE id = 1; DELETE FROM items; TRUNCATE items")
        source.insert(3, 3)
    assert [record.op for record in await own_sink.records()] == ["u", "c"]


async def test_an_outbox_s_new_rows_become_events_and_its_other_changes_nothing(
    source, broker, caplog
):
    source.sql(OUTBOX)
    ids = [emit(source, 1)]
    async with relaying(source, broker, transforms=[outbox("outbox")]):
        ids += [emit(source, 2), emit(source, 3, "odd kind.*")]
        source.sql("UPDATE outbox SET type = 'x'; UPDATE outbox SET id = gen_random_uuid()")
        source.sql("DELETE FROM outbox; TRUNCATE outbox; ALTER TABLE outbox RENAME TO events")
        ids.append(emit(source, 4, table="events"))
        source.insert(1, 1)
    records = await broker.records()
    odd = "outbox.event.odd--20kind--2E--2A"
    assert {record.topic for record in records} == {ITEMS, "outbox.event.Order", odd}
    assert [(r.key, r.value, r.headers) for r in records if r.topic.endswith("Order")] == [
        ("7", f'{{"n": {n}}}', {"id": ids[n - 1]}) for n in (1, 2, 4)
    ]
    assert caplog.text.count("are updated, which sends nothing") == 1


async def test_an_outbox_that_cannot_be_routed_is_refused(source, own_sink):
    source.sql(OUTBOX)
    emit(source, 1, None)
    for table, message in [
        ("outbx", "has no table outbx; it has public.items, public.outbox"),
        ("items", "lacks aggregatetype, aggregateid, payload"),
        ("outbox", "has no aggregatetype"),
    ]:
        with pytest.raises(InvalidConfigError, match=message):
            await relay(source, own_sink, transforms=[outbox(table)])
