"""Generated messages round-trip, and any other input decodes or raises `DecodeError`."""

import tracemalloc
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpool.cdc import Column, DecodeError, Op, Position
from gpool.postgres._pgoutput.decoder import Decoder
from gpool.postgres._pgoutput.sequencer import Sequencer
from gpool.postgres._pgoutput.values import split_copy_line

from . import encoding as wire
from .encoding import UNCHANGED

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

UINT32 = st.integers(0, 2**32 - 1)
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0")
NAMES = st.text(CHARACTERS, min_size=1, max_size=6)
TEXT = st.text(CHARACTERS, max_size=12)
VALUES = st.one_of(TEXT, st.none(), st.just(UNCHANGED))
COLUMNS = st.lists(
    st.builds(Column, NAMES, UINT32, st.integers(-1, 2**31 - 1), st.booleans()),
    unique_by=lambda column: column.name,
    max_size=5,
)
PAIR = [Column("id", 23, -1, True), Column("body", 25, -1, False)]


def sent(columns, values):
    return {c.name: v for c, v in zip(columns, values, strict=True) if v is not UNCHANGED}


def knowing(columns, *, typed=False):
    decoder = Decoder(typed=typed)
    assert decoder.decode(wire.relation(1, "s", "t", columns)).columns == tuple(columns)
    return decoder


def sequence(*messages, **options):
    sequencer = Sequencer((0, 0), **options)
    for message in messages:
        sequencer.feed(wire.frame(message))
    return sequencer.events


@seeded
@given(UINT32, NAMES, NAMES, COLUMNS, st.data())
def test_changes_round_trip(oid, schema, table, columns, data):
    width = {"min_size": len(columns), "max_size": len(columns)}
    old, new = data.draw(st.lists(TEXT | st.none(), **width)), data.draw(st.lists(VALUES, **width))
    carried = [o if n is UNCHANGED and o is not None else n for o, n in zip(old, new, strict=True)]
    key = [(o or "k") if c.is_key else None for c, o in zip(columns, old, strict=True)]
    key_row = {c.name: k for c, k in zip(columns, key, strict=True) if c.is_key}
    decoder = Decoder()
    decoder.decode(wire.relation(oid, "stale", "stale", PAIR))
    decoder.decode(wire.relation(oid, schema, table, columns))
    for message, *expected in [
        (wire.insert(oid, new), Op.INSERT, None, sent(columns, new)),
        (wire.update(oid, new), Op.UPDATE, None, sent(columns, new)),
        (wire.update(oid, new, old), Op.UPDATE, sent(columns, old), sent(columns, carried)),
        (wire.delete(oid, old), Op.DELETE, sent(columns, old), None),
        (wire.delete(oid, key, b"K"), Op.DELETE, key_row, None),
    ]:
        event = decoder.decode(message)
        assert [event.op, event.before, event.after] == expected
        assert (event.schema, event.table, event.columns) == (schema, table, tuple(columns))


@seeded
@given(st.integers(1, 2**64 - 2), UINT32, st.datetimes(datetime(1970, 1, 1)), TEXT, st.binary())
def test_transactions_round_trip(lsn, xid, time, prefix, content):
    since_2000 = (time - datetime(2000, 1, 1)) // datetime.resolution
    first, second, message, lone = sequence(
        wire.begin(lsn - 1, since_2000, xid),
        wire.origin(5, "elsewhere"),
        wire.relation(1, "", "a", PAIR),
        wire.relation(2, "s", "b", []),
        wire.truncate(1, 2),
        wire.message(prefix, content),
        wire.commit(lsn - 1, lsn),
        wire.stream_abort(xid),
        wire.message(prefix, content, transactional=False, lsn=lsn + 1),
        messages=True,
    )
    assert (first.op, first.table, second.table) == (Op.TRUNCATE, "a", "b")
    assert first.truncated_with == second.truncated_with == (("pg_catalog", "a"), ("s", "b"))
    assert (message.prefix, message.content) == (lone.prefix, lone.content) == (prefix, content)
    assert (first.xid, lone.xid) == (xid, None)
    assert first.commit_time in (time.replace(tzinfo=UTC), None if time.year > 9000 else ...)
    assert [(e.position, e.ends_transaction) for e in (first, second, message, lone)] == [
        (Position(lsn - 1, 1), False),
        (Position(lsn - 1, 2), False),
        (Position(lsn), True),
        (Position(lsn + 1), True),
    ]


@pytest.mark.parametrize(
    ("new", "before", "after"),
    [
        (["2", UNCHANGED], {"id": "1"}, {"id": "2"}),
        ([UNCHANGED, None], None, {"id": "1", "body": None}),
    ],
    ids=["changed", "only stored out of line"],
)
def test_a_key_row_is_a_before_only_if_the_key_changed(new, before, after):
    event = knowing(PAIR).decode(wire.update(1, new, ["1", None], b"K"))
    assert (event.before, event.after, event.key) == (before, after, {"id": "1"})


def test_a_domain_is_typed_as_its_base_and_a_namesake_is_not():
    decoder = Decoder(typed=True)
    decoder.decode(wire.data_type(2**32 - 1, "", "int4"))
    decoder.decode(wire.data_type(20_000, "mine", "int4"))
    columns = [Column("a", 2**32 - 1, -1, True), Column("b", 20_000, -1, False)]
    decoder.decode(wire.relation(1, "s", "t", columns))
    assert decoder.decode(wire.insert(1, ["7", "7"])).after == {"a": 7, "b": "7"}


TYPED = {
    16: "t",
    17: r"\x00ff",
    23: "12",
    701: "1.5",
    869: "10.0.0.1/8",
    1007: "[0:1]={1,NULL}",
    1082: "2024-02-03",
    1114: "2024-02-03 04:05:06.7",
    1184: "2024-02-03 04:05:06+00",
    1186: "1 year 2 days 03:04:05",
    1266: "04:05:06+02",
    1700: "1.50",
    2950: "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    3802: '{"a": [1]}',
    3904: "[1,5)",
    4451: "{[1,5),[7,9)}",
}
WIDE = [Column(f"c{oid}", oid, -1, oid == 23) for oid in TYPED]
ROW = list(TYPED.values())
SAMPLES = {
    "begin": wire.begin(5),
    "commit": wire.commit(5, 6),
    "relation": wire.relation(1, "s", "t", WIDE),
    "type": wire.data_type(20_000, "", "_int4"),
    "insert": wire.insert(1, ROW),
    "update": wire.update(1, [UNCHANGED, None, *ROW[2:]], ROW),
    "delete": wire.delete(1, ROW, b"K"),
    "truncate": wire.truncate(1, 1),
    "message": wire.message("prefix", b"content"),
}
each_sample = pytest.mark.parametrize("message", SAMPLES.values(), ids=SAMPLES)


@each_sample
def test_a_message_cut_short_or_padded_is_refused(message):
    opening = [SAMPLES["relation"]] + ([] if message == SAMPLES["begin"] else [SAMPLES["begin"]])
    sequence(*opening, message, typed=True)
    for wrong in [*(message[:size] for size in range(len(message))), message + b"\0"]:
        with pytest.raises(DecodeError):
            sequence(*opening, wrong, typed=True)


@each_sample
def test_no_claimed_length_is_allocated_or_counted_to(message):
    decoders = [knowing(WIDE) for _ in message]
    tracemalloc.start()
    try:
        for at in range(1, len(message)):
            with suppress(DecodeError):
                decoders.pop().decode(message[:at] + b"\x7f\xff\xff\xff" + message[at + 4 :])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000


EDITS = st.tuples(st.integers(0, 2000), st.integers(0, 4), st.binary(max_size=4))


@settings(seeded, max_examples=600)
@given(st.sampled_from(list(SAMPLES)), st.lists(EDITS, min_size=1, max_size=3), st.booleans())
def test_an_altered_stream_gives_whole_events_or_a_decode_error(kind, edits, typed):
    frames = {name: bytearray(wire.frame(message)) for name, message in SAMPLES.items()}
    frames["commit"] = frames.pop("commit")
    for at, size, replacement in edits:
        at %= len(frames[kind]) + 1
        frames[kind][at : at + size] = replacement
    sequencer = Sequencer((0, 0), typed=typed, messages=True)
    with suppress(DecodeError):
        for frame in frames.values():
            sequencer.feed(bytes(frame))
    for event in sequencer.events:
        assert event.op.name in repr(event) and event.position > Position(0)
        assert event.commit_time is None or event.commit_time.tzinfo is UTC
        assert set(event.key or ()) <= {column.name for column in event.columns}


@pytest.mark.parametrize("column", WIDE, ids=lambda column: column.name)
def test_typed_text_that_a_loader_cannot_read_raises_nothing_else(column):
    decoder, text = knowing([column], typed=True), TYPED[column.type_oid]
    for at in range(len(text) + 1):
        for junk in ("", "x", "-", "{", '"', "\\", "9" * 30, "é", "\udcff"):
            for altered in (text[:at] + junk, text[:at] + junk + text[at + 1 :]):
                assert list(decoder.decode(wire.insert(1, [altered])).after) == [column.name]


@pytest.mark.parametrize(
    "messages",
    [
        [wire.insert(1, ["1", "x"])],
        [wire.commit(5, 6)],
        [wire.begin(5), wire.begin(6)],
        [wire.begin(5), wire.commit(6, 7)],
        [wire.begin(5), wire.commit(5, 5)],
        [wire.begin(5), wire.message("p", b"", transactional=False)],
        [wire.begin(5), wire.insert(2, ["1", "x"])],
        [wire.begin(5), wire.insert(1, ["1"])],
        [b"S\0\0\0\1\1"],
    ],
)
def test_messages_out_of_place_are_refused(messages):
    with pytest.raises(DecodeError):
        sequence(wire.relation(1, "s", "t", PAIR), *messages)


@pytest.mark.parametrize("frame", [b"", b"w", b"k", b"x" * 18, wire.keepalive(1) + b"\0"])
def test_a_frame_of_no_known_shape_is_refused(frame):
    with pytest.raises(DecodeError):
        Sequencer((0, 0)).feed(frame)


@seeded
@given(st.lists(st.none() | st.text("\\N\t\n\r\b\f\vtn.é"), min_size=1))
def test_copy_lines_round_trip(fields):
    escapes = str.maketrans(
        {a: f"\\{b}" for a, b in zip("\\\t\n\r\b\f\v", "\\tnrbfv", strict=True)}
    )
    line = "\t".join(r"\N" if field is None else field.translate(escapes) for field in fields)
    assert split_copy_line(f"{line}\n".encode()) == fields
