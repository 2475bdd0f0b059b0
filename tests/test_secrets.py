"""However a connection string is mistyped, its password reaches no message and no name look-up."""

import traceback

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gpool
from gpool.dbapi import _mysql_url, _sqlite_location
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


ELSEWHERE = [
    "mysql://app:{}@db:3306/shop",
    "mysql://app:{}@db/shop?ssl-mode=required",
    "mysql://root@db/shop;password={}",
    "mysql://root@db;password={}",
    "mysql://root@db/shop&pwd={}",
    "mysql://root@db/shop?password={}",
    "mysql://root@db/shop?ssl-mode=required;password={}",
    "mysql://root@db/shop?ssl-ca=ca.pem,Password={}",
    "mysql://root@db/shop?unix-socket=/run/x passwd={}",
    "jdbc:mysql://app:{}@db/shop",
    "jdbc:oracle:thin:app/{}@db",
    "app:{}@tcp(db:3306)/shop",
    "'mysql://app:{}@db/shop'",
    "Data Source=app.db;Password={}",
    "file://app:{}@db/shop",
    "file:app.db?mode=ro;password={}",
    "file:missing/app.db;password={}",
]


def left_by_mysql(text):
    return repr(_mysql_url.parse(text))


def left_by_sqlite(text):
    return _sqlite_location.locate(text).label


def left_by_postgres(text):
    return repr(conninfo.parse(text) | {"password": ""})


def left_as_a_vendor(text):
    gpool.open_pool(vendor=text)


@pytest.mark.parametrize(
    "left", [left_by_mysql, left_by_sqlite, left_by_postgres, left_as_a_vendor]
)
@settings(max_examples=300, deadline=None)
@given(st.sampled_from(ELSEWHERE + FORMS[:3]), noise, noise)
@example(ELSEWHERE[2], "", "")
@example(ELSEWHERE[9], "", "")
def test_no_vendor_shows_a_password_of_any_vendors_form(left, form, before, after):
    text = form.format(before + SECRET + after)
    try:
        shown = left(text)
    except gpool.Error as error:
        shown = ""
        while error is not None:  # Those that `from None` hides count too.
            shown, error = shown + repr(error), error.__cause__ or error.__context__
    assert SECRET.lower() not in shown.lower()


@pytest.mark.parametrize(
    "text", ["user=svc:5432@REALM", "options='-c app.password=x'", "host=/tmp/ab:c@d"]
)
def test_what_only_resembles_a_password_is_accepted(text):
    assert list(conninfo.parse(text)) == [text.partition("=")[0]]


@pytest.mark.parametrize(
    ("text", "vendor"),
    [
        ("mysql://app@db/shop", "mysql"),
        ("jdbc:mariadb://db/shop?user=app", "mysql"),
        ("DATABASE_URL='mysql+pymysql://db/shop'", "mysql"),
        ("sqlite:///app.db", "sqlite"),
        ("data/app.sqlite3", "sqlite"),
        (":memory:", "sqlite"),
        ("mssql+pyodbc://db/shop", "dbapi"),
    ],
)
def test_another_databases_address_is_answered_with_its_vendor(text, vendor):
    with pytest.raises(gpool.InvalidConfigError, match=f'vendor="{vendor}"'):
        gpool.open_pool(text)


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
