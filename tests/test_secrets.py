"""However a connection string is mistyped, its password reaches no message and no name look-up."""

import traceback

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpool
from gpool.postgres._wire import conninfo

SECRET = "SECRET"
FORMS = [
    "postgresql://app:{}@db:5432/shop",
    "postgresql://app:{}@db/shop?sslmode=require",
    "postgresql://app:{}@db",
    "postgresql://db/shop?user=app&password={}",
    *[sep.join(["host=db", "port=5432", "user=app", "password={}"]) for sep in " ;,&\n"],
    *[sep.join(["password={}", "host=db"]) for sep in (" ", ";", "; ")],
    "Server=db;Database=shop;User Id=app;Password={}",
]
noise = st.lists(st.sampled_from([*"a1@:/?#%&=;,'\"\\ []é", "%ff", "%40"]), max_size=5).map("".join)


@settings(max_examples=1500, deadline=None)
@given(st.sampled_from(FORMS), noise, noise)
@example(FORMS[0], "a?b@", "")
@example(FORMS[0], "", "%ff")
@example(FORMS[0], "", '%"=')
@example(FORMS[0], '=" ', "%")
@example(FORMS[5], "", "")
def test_a_password_stays_in_its_place_or_the_string_is_refused(form, before, after):
    try:
        params = conninfo.parse(form.format(before + SECRET + after))
    except gpool.InvalidConfigError as error:
        shown = "".join(traceback.format_exception(error))
    else:
        params.pop("password", None)
        shown = repr(params)
    assert SECRET not in shown.replace("before + SECRET + after", "")


@pytest.mark.parametrize(
    ("parameter", "advice"),
    [
        ("ssl=require", "sslmode=require"),
        ("schema=shop", "search_path"),
        ("currentSchema=shop", "search_path"),
        ("pgbouncer=true", "statement_cache_capacity=0"),
        ("connection_limit=5", "max_conns"),
    ],
)
def test_another_drivers_parameter_is_answered_with_ours(parameter, advice):
    with pytest.raises(gpool.InvalidConfigError, match=advice) as caught:
        gpool.open_pool(f"postgresql://db/shop?{parameter}")
    assert "remove" not in str(caught.value)
