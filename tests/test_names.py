import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpool
from gpool.postgres._sql.names import TableName

NAMES = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=15
)


@pytest.mark.parametrize(
    ("table", "quoted"),
    [
        ("users", '"users"'),
        ("Public.Users", '"Public"."Users"'),
        (" public . order items\n", '"public"."order items"'),
        ('public."My.Table"', '"public"."My.Table"'),
        ('" a""b "', '" a""b "'),
        (("a.b", '"; --'), '"a.b"."""; --"'),
    ],
)
def test_each_part_is_taken_exactly(table, quoted):
    assert TableName.parse(table).quoted == quoted


@pytest.mark.parametrize(
    "table",
    [
        "",
        "a.",
        ".a",
        "a.b.c",
        '"a',
        'a"b',
        '""',
        "a\0",
        "é" * 32,
        "\ud800",
        ("a",),
        None,
        " " * 10**6,
    ],
    ids=lambda table: ascii(table)[:12],
)
def test_an_unreadable_table_is_refused(table):
    with pytest.raises(gpool.InvalidConfigError):
        TableName.parse(table)


@settings(derandomize=True, database=None)
@given(st.builds(TableName, st.none() | NAMES, NAMES))
def test_both_written_forms_read_back(table):
    assert TableName.parse(str(table)) == TableName.parse(table.quoted) == table
