"""Values mean the same whatever the database's encoding and the client's environment."""

from contextlib import ExitStack, suppress

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from gpool.cdc import DecodeError
from gpool.postgres._pgoutput.values import CODECS

from ..support.servers import temporary_database
from .helpers import Source, is_load_end, take, take_until


@pytest.fixture
def encoded(cluster):
    """Makes a source whose database has the given encoding."""

    def make(encoding):
        options = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
        dsn = stack.enter_context(temporary_database(cluster, options))
        return Source(make_conninfo(dsn, client_encoding="UTF8"))

    with ExitStack() as stack:
        yield make


async def loaded_and_streamed(source, insert, **options):
    """Return a row as a load gives it, having seen that the stream gives the same."""
    source.sql(insert)
    async with source.stream(snapshot=True, **options) as stream:
        _, loaded, _ = await take_until(stream, is_load_end)
        source.sql(f"TRUNCATE items; {insert}")
        _, streamed = await take(stream, 2)
    assert (loaded.after, loaded.columns) == (streamed.after, streamed.columns)
    return loaded.after


async def test_a_byte_that_the_encoding_leaves_undefined_is_delivered(encoded):
    insert = r"INSERT INTO items VALUES (1, '€é' || convert_from('\x81', 'WIN1252'))"
    row = await loaded_and_streamed(encoded("WIN1252"), insert, publication_name="café")
    assert row["name"] == "€é\udc81"


def test_each_codec_agrees_with_the_server_on_every_character(admin):
    for encoding in CODECS.keys() - {"SQL_ASCII"}:
        agreed = 0
        for byte in (bytes([number]) for number in range(128, 256)):
            with suppress(psycopg.errors.UntranslatableCharacter):
                [text] = admin.execute("SELECT convert_from(%s, %s)", [byte, encoding]).fetchone()
                assert byte.decode(CODECS[encoding]) == text
                agreed += 1
        assert agreed > 64


async def test_a_character_that_cannot_be_converted_has_a_way_past(encoded):
    source = encoded("EUC_JP")
    async with source.stream() as stream:
        source.sql(r"INSERT INTO items VALUES (1, convert_from('\xa9a1', 'EUC_JP'))")
        with pytest.raises(DecodeError, match="drop the slot and load again"):
            await anext(stream)
    source.sql("UPDATE items SET name = '日本'")
    async with source.subscriber() as subscriber:
        await subscriber.drop_slot(source.slot)
    async with source.stream(snapshot=True) as stream:
        assert (await take(stream, 2))[1].after["name"] == "日本"


async def test_a_name_that_is_too_long_in_utf8_alone_is_loaded(encoded):
    source, name = encoded("WIN1251"), "я" * 39
    source.sql(f"ALTER TABLE items RENAME name TO {name}")
    row = await loaded_and_streamed(source, "INSERT INTO items VALUES (1, 'ж')")
    assert row == {"id": "1", name: "ж"}


async def test_the_environment_does_not_override_the_pinned_settings(source, monkeypatch):
    source.sql("ALTER TABLE items ADD at timestamptz")
    monkeypatch.setenv("PGTZ", "Asia/Kolkata")
    monkeypatch.setenv("PGDATESTYLE", "German")
    row = await loaded_and_streamed(source, "INSERT INTO items VALUES (1, '', '2024-02-03 04:05Z')")
    assert row["at"] == "2024-02-03 04:05:00+00"


async def test_a_domain_over_one_byte_characters_is_typed_alike(source):
    source.sql('CREATE DOMAIN flags AS "char"[]; ALTER TABLE items ADD flags flags')
    row = await loaded_and_streamed(source, "INSERT INTO items VALUES (1, '', '{a,b}')", typed=True)
    assert row["flags"] == ["a", "b"]
