"""If one of these fails, psycopg has moved something: see postgres/_wire/undocumented.py."""

import psycopg
import pytest
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer

from gpool.postgres._values import results
from gpool.postgres._values.adapters import new_template
from gpool.postgres._values.converter import Converter
from gpool.postgres._wire import undocumented


def unconnected():
    return pq.PGconn.connect_start(b"sslmode=invalid")


def test_format_row_text_appends_an_escaped_line():
    out = bytearray(b"before\n")
    undocumented.format_row_text([1, "a\tb", None], Transformer(), out)
    assert out == b"before\n1\ta\\tb\t\\N\n"


def test_format_row_binary_appends_a_counted_row():
    out, transformer = bytearray(b"before"), Transformer()
    transformer.set_dumper_types([psycopg.postgres.types["int4"].oid] * 2, pq.Format.BINARY)
    undocumented.format_row_binary([1, None], transformer, out)
    assert out == b"before" + bytes.fromhex("0002 00000004 00000001 ffffffff")


def test_libpq_can_be_asked_for_a_sync_without_a_flush():
    assert undocumented._send_pipeline_sync is not None
    with pytest.raises(psycopg.OperationalError, match="failed to sync pipeline"):
        undocumented.sync_without_flush(unconnected())


def test_error_from_result_makes_an_exception():
    result = unconnected().make_empty_result(pq.ExecStatus.FATAL_ERROR)
    assert isinstance(undocumented.error_from_result(result), psycopg.Error)


def test_every_stock_adapter_accepts_the_stand_in_connection():
    context = Converter(undocumented.adapter_connection(unconnected()), new_template())
    loaders = [
        context.transformer().get_loader(oid, format)
        for info in psycopg.adapters.types
        for oid in (info.oid, info.array_oid)
        for format in pq.Format
    ]
    assert len(loaders) > 200
    assert context.transformer().dump_sequence(["a", {}], [PyFormat.AUTO] * 2) == [b"a", b"{}"]


def test_the_stock_loaders_still_have_the_names_that_allow_binary_results():
    assert results.suits_binary(new_template(), tuple(results._SAME_IN_BINARY))
    assert results.suits_binary(new_template(), tuple(results._ALSO_SAME), for_floats=True)


def test_libpq_tells_the_size_of_a_result():
    assert undocumented.memory_size(unconnected().make_empty_result(pq.ExecStatus.TUPLES_OK)) > 0
