"""Reading the SQL of SQLite, MySQL and unknown databases, with no server."""

import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpool.dbapi import _mysql_sql, _sqlite_sql
from gpool.dbapi._generic_sql import controls_transaction
from gpool.dbapi._sqltext import POSTGRES, SQLITE, mask, mysql

MARIADB, MYSQL = mysql("5.5.5-10.11.6-MariaDB"), mysql("8.4.2")
WORDS = [*"';\"`[]\n x", "--", "/*", "*/", "; END", "; END;", "CREATE TRIGGER t ", "SELECT 1"]


@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=12).map("".join))
def test_sqlite_agrees_that_each_statement_but_the_last_is_whole(script):
    parts = list(_sqlite_sql.statements(script))
    assert all(sqlite3.complete_statement(f"{part};") for part in parts[:-1])
    for part in parts:
        cuts = [at + 1 for at, character in enumerate(part) if character == ";"]
        assert not any(sqlite3.complete_statement(part[:cut]) for cut in cuts)


@pytest.mark.parametrize(
    ("sql", "on_mariadb", "on_mysql"),
    [
        ("/*! a */", "a", "a"),
        ("/*!50700 a */", "", "a"),
        ("/*!90000 a /* b */ c */ d", "d", "d"),
        ("/*M!100000 a */", "a", ""),
        ("/*M!120000 a */", "", ""),
    ],
)
def test_which_comments_a_server_runs(sql, on_mariadb, on_mysql):
    assert (mask(sql, MARIADB).strip(), mask(sql, MYSQL).strip()) == (on_mariadb, on_mysql)


@pytest.mark.parametrize(
    ("sql", "dialect", "outside", "inside"),
    [
        ("SELECT 1; begin isolation level serializable", POSTGRES, True, True),
        ("SELECT $$; END $$; END", POSTGRES, True, True),
        ("PREPARE TRANSACTION 'x'", POSTGRES, True, True),
        ("CREATE TRIGGER t AFTER INSERT ON a BEGIN SELECT 1; END", SQLITE, False, False),
        ("CREATE TRIGGER t AFTER INSERT ON a BEGIN SELECT 1; END; COMMIT", SQLITE, True, True),
        ("CREATE PROCEDURE p() BEGIN IF 1 THEN DO 1; END IF; COMMIT; END", MYSQL, False, False),
        ("CREATE TABLE event (begin int); COMMIT", MYSQL, True, True),
        ("IF 1 THEN DO 1; END IF", MARIADB, False, False),
        ("DECLARE n NUMBER; BEGIN n := 1; COMMIT; END;", None, False, True),
        ("CREATE PACKAGE p AS PROCEDURE q; END;", None, False, False),
    ],
)
def test_which_sql_begins_or_ends_a_transaction(sql, dialect, outside, inside):
    assert controls_transaction(sql, dialect, in_ours=False) == outside
    assert controls_transaction(sql, dialect, in_ours=True) == inside


@pytest.mark.parametrize("unit", ["';", "/*", "/*!", "--", "$a", "IF ", "SET STATEMENT ", "; END"])
def test_long_and_broken_sql_is_read_in_linear_time(unit):
    """In quadratic time, any of these would outlast the test's time limit."""
    sql = "DO 1;" + unit * (200_000 // len(unit))
    assert _mysql_sql.read(sql, MARIADB, autocommit=True).words[0] == "DO"
    assert next(iter(list(_sqlite_sql.statements(sql)))) == "DO 1"
    assert controls_transaction(sql, None, in_ours=True) == (unit == "; END")
