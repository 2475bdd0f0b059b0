"""A bad option is named before any I/O."""

import pytest

import gpool
from gpool.cdc import NoTablesError, Position
from gpool.postgres._source.options import read_options, read_request

NAMES = {"slot_name": "s", "publication_name": "p"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slot": "s"}, "unknown option 'slot'"),
        ({"create_slots": True}, "did you mean 'create_slot'"),
        *[({"slot_name": name}, "slot_name") for name in ("", "A", "a-b", "a\n", "a" * 64, None)],
        *[({"publication_name": name}, "publication_name") for name in ("", "a\0", "é" * 32, 1)],
        ({"tables": 5}, "tables must be a list"),
        ({"tables": ["a.b.c"]}, "as a table"),
        ({"tables": [["public", "users"]]}, "not one table"),
        ({"publish": ["inserts"]}, "did you mean 'insert'"),
        ({"publish": []}, "publish"),
        *[({"start_lsn": lsn}, "start_lsn") for lsn in (-1, "16B3748", Position(1), None)],
        *[({"standby_interval": time}, "standby_interval") for time in (0, "1", float("nan"))],
        *[({"buffer": size}, "buffer") for size in (0, 1.5, True, None)],
        ({"reconnect_timeout": -1}, "reconnect_timeout"),
        ({"connect_timeout": 0}, "connect_timeout"),
        ({"before_connect": "hook"}, "before_connect"),
        ({"control_conninfo": "nonsense"}, "control_conninfo"),
        *[
            ({flag: "no"}, f"{flag} must be True or False")
            for flag in ("create_slot", "create_publication", "typed", "messages", "failover")
        ],
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(gpool.InvalidConfigError, match=message):
        gpool.open_subscriber("", **NAMES | options)


@pytest.mark.parametrize("missing", NAMES)
def test_both_names_are_required(missing):
    with pytest.raises(gpool.InvalidConfigError, match=f"{missing} is required"):
        gpool.open_subscriber("", **{k: v for k, v in NAMES.items() if k != missing})


def test_creating_a_publication_needs_tables():
    with pytest.raises(NoTablesError):
        gpool.open_subscriber("", **NAMES, create_publication=True)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"after": 5}, "after must be"),
        ({}, {"after": "0/16B3748"}, "as a position"),
        ({"start_lsn": 5}, {"after": Position(6)}, "not both"),
        ({}, {"snapshot": 1}, "snapshot must be"),
    ],
)
def test_a_bad_argument_to_subscribe_is_named(options, arguments, message):
    defaults = {"after": None, "snapshot": False, "manual_ack": False, "heartbeats": False}
    with pytest.raises(gpool.InvalidConfigError, match=message):
        read_request(read_options("", NAMES | options), **defaults | arguments)


def test_the_default_of_every_option():
    config = read_options("", NAMES)
    assert vars(config) == {
        "source": config.source,
        "control": config.source,
        "slot": "s",
        "publication": "p",
        "tables": (),
        "schemas": (),
        "create_publication": False,
        "create_slot": False,
        "publish": None,
        "start_lsn": 0,
        "standby_interval": 10,
        "buffer": 256,
        "chunk_size": 10_000,
        "typed": False,
        "messages": False,
        "schema_changes": False,
        "reconnect_timeout": 120,
        "failover": False,
        "instruments": (),
    }
    assert (config.source.timeout, config.source.before_connect) == (None, None)


def test_a_schema_may_be_quoted_as_it_is_in_a_tables_name():
    given = ['"Sales"', "Sales", ' "a.""b" ', "My.Schema ", 'say "x"']
    config = read_options("", {**NAMES, "schemas": given})
    assert config.schemas == ("Sales", 'a."b', "My.Schema ", 'say "x"')


def test_the_repr_has_no_password():
    assert "hunter2" not in repr(read_options("password=hunter2", NAMES))
