import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpool import InvalidConfigError
from gpool.relay._topics import check_prefix, table_topic


@pytest.mark.parametrize(
    ("table", "part"),
    [
        ("Order_items2", "Order_items2"),
        ("a-b", "a-b"),
        ("a.b", "a--2Eb"),
        ("a--2Eb", "a--2D-2Eb"),
        ("a-", "a--2D"),
        ("é", "--C3--A9"),
        ("*" * 63, "--2A" * 13 + "--2---3c65b8ca764f8ab7ddab8fc89be86b3d"),
    ],
)
def test_names_never_change(table, part):
    assert table_topic("shop", "public", table) == f"shop.public.{part}"


@given(st.text(min_size=1, max_size=63), st.text(min_size=1, max_size=63))
def test_any_name_is_legal_in_both_brokers(schema, table):
    topic = table_topic("p" * 64, schema, table)
    assert len(topic) <= 249 and re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", topic, re.ASCII)


def test_no_two_names_collide():
    names = [""]
    for _ in range(6):
        names = ["", *(name + letter for name in names for letter in "-.2DE")]
    names += ["." * 62 + letter for letter in "-.2DE"]
    assert len({table_topic("shop", "public", name) for name in names}) == len(names)
    assert table_topic("shop", "a.b", "c") != table_topic("shop", "a", "b.c")


@pytest.mark.parametrize(
    "prefix", ["", ".a", "a.", "a..b", "a b", "a.>", "é", "a\n", "a" * 65, None]
)
def test_a_bad_prefix_is_refused(prefix):
    with pytest.raises(InvalidConfigError, match="topic_prefix"):
        check_prefix(prefix)
