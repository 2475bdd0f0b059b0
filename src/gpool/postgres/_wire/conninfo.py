"""Connection strings: from what was pasted to one set of libpq parameters per host.

No message made here quotes the string, since any part of a broken one may be a password.
"""

import difflib
import random
import re
from collections.abc import Iterator, Mapping

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ..._api.errors import InvalidConfigError
from ..._util.redaction import holds_password, is_more_than_hosts, names_password

Params = dict[str, str]

# How a URL arrives from a .env file, a shell or a cloud console.
_LEAD_IN = re.compile(r"""^(?:(?:export\s+)?[A-Z_][A-Z0-9_]*\s*=\s*|psql\s+)(?=["']|postgres)""")
_SCHEME = re.compile(r"^(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_OTHER_VENDORS = {
    "mysql": r"(?:jdbc:)?(?:mysql|mariadb)(?:\+\w+)?:",
    "sqlite": r"(?:jdbc:)?sqlite3?(?:\+\w+)?:|file:|:memory:$|[^=:]*\.(?:db3?|sqlite3?)$",
    "dbapi": r"(?:jdbc:)?(?:duckdb|mssql|sqlserver|oracle)(?:\+\w+)?:",
}
_ESCAPE_HINT = "in a URL, percent-encode any of @ : / ? # % and spaces in the user or password"

_FORMS = "Write postgresql://user:password@host:5432/database or host=... user=... dbname=..."

_KEYWORDS = [option.keyword.decode() for option in pq.Conninfo.parse(b"")]
_KEYWORD = rf"(?i:{'|'.join(_KEYWORDS)}|pass|pwd|uid|username|database)\s*="
# Errors show these values, and the first two go into a name look-up.
_SHOWN = ("host", "hostaddr", "user", "dbname", "service")
# libpq's message up to its first quote of the user's text, which may have quotes of its own.
_OWN_WORDS = re.compile(r'(?:[^"]*(?:missing|matching|separator) "[]=]")?[\w\s/:%-]*')

# What other drivers' URLs carry, and how gpool says the same.
_SEARCH_PATH = "pass settings={'search_path': ...}, or write options=-csearch_path%3D..."
_EQUIVALENTS = {
    "ssl": "write sslmode=require for TLS, sslmode=verify-full to check the server too, or "
    "sslmode=disable",
    "sslaccept": "write sslmode=verify-full to check the server's certificate",
    "schema": _SEARCH_PATH,
    "currentSchema": _SEARCH_PATH,
    "search_path": _SEARCH_PATH,
    "pgbouncer": "pass statement_cache_capacity=0",
    "statement_cache_size": "pass statement_cache_capacity",
    "prepared_statement_cache_size": "pass statement_cache_capacity",
    "connection_limit": "pass max_conns",
    "pool_max_conns": "pass max_conns",
    "pool_min_conns": "pass min_conns",
    "pool_timeout": "pass acquire_timeout",
}

# libpq would otherwise leave a dead peer to the system's default of two hours.
_KEEPALIVES = {"keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}


def parse(conninfo: object, option: str = "conninfo") -> Params:
    """Return the parameters that the string itself gives. Does no I/O."""
    if not isinstance(conninfo, str) or "\0" in conninfo:
        found = "one with a NUL" if isinstance(conninfo, str) else type(conninfo).__name__
        raise InvalidConfigError(f"{option} must be a str, a URL or key=value pairs, not {found}")
    cleaned = _LEAD_IN.sub("", conninfo.strip().lstrip("\ufeff"))
    if cleaned[:1] in "\"'" and cleaned[:1] == cleaned[-1:]:
        cleaned = cleaned[1:-1].strip()
    cleaned = _SCHEME.sub("postgresql://", cleaned)
    for vendor, pattern in _OTHER_VENDORS.items():
        if re.match(pattern, cleaned, re.IGNORECASE):
            raise InvalidConfigError(
                f'{option} is not for PostgreSQL: a pool for it needs vendor="{vendor}". '
                f"{_FORMS} for PostgreSQL"
            )
    if cleaned.startswith("postgresql://") and _has_stray_at(cleaned.removeprefix("postgresql://")):
        raise InvalidConfigError(f"{option} is ambiguous: {_ESCAPE_HINT}")
    try:
        params = {key: str(value) for key, value in conninfo_to_dict(cleaned).items()}
    except psycopg.ProgrammingError as error:
        problem = _without_secrets(str(error))
    except UnicodeError:
        problem = f"part of it is not valid UTF-8; {_ESCAPE_HINT}"
    else:
        if not (problem := _misreading(params)):
            return params
    # Raised out here, so that the traceback does not carry libpq's own message along.
    raise InvalidConfigError(f"{option} is malformed: {problem}")


def _has_stray_at(url: str) -> bool:
    """Whether libpq might take part of the password for the host, the database or a parameter.

    It ends the password at the first "@", unless a "/" comes before that.
    """
    credentials = re.match(r"[^@/]*@", url)
    if credentials and re.search(rf"\?{_KEYWORD}", credentials[0]):
        return True  # As in host:5432?password=p@ss.
    has_password = ":" in url.partition("@")[0]
    place, _, query = url[credentials.end() if credentials else 0 :].partition("?")
    server, slash, database = place.partition("/")
    if "@" in server or ("@" in database and has_password):
        return True
    return "@" in query and has_password and not (slash and re.match(_KEYWORD, query))


def _misreading(params: Params) -> str:
    """Say what is wrong if one value seems to have swallowed others, or else return ""."""
    if not re.fullmatch(r"[\d,\s]*", params.get("port", "")):
        return f"the port is not a number. {_FORMS}; {_ESCAPE_HINT}"
    for key, value in params.items():
        if _runs_on(key, value, alone=len(params) == 1):
            return (
                f"the value of {key} runs on into other parameters. Separate pairs with spaces, "
                f"not ';' or ',', and leave no value empty. {_FORMS}"
            )
    for host in params.get("host", "").split(","):
        if not host.strip().startswith(("/", "@")) and is_more_than_hosts(host):
            return f"the host is not a name or an address. {_FORMS}; {_ESCAPE_HINT}"
    return ""


def _runs_on(key: str, value: str, *, alone: bool) -> bool:
    if key in ("password", "sslpassword"):
        return alone and re.search(rf";\s*{_KEYWORD}", value) is not None
    if key == "options":  # A setting may have any name, as in -c app.password=...
        return any(names_password(part) for part in re.findall(r"[;&,]\s*\w+\s*=", value))
    if key not in _SHOWN:
        return names_password(value)
    # A role's name may have both ":" and "@", as a Kerberos principal does.
    misplaced = holds_password if key != "user" or "://" in value else names_password
    return misplaced(value) or re.search(rf"(?:^|\W){_KEYWORD}", value) is not None


def _without_secrets(message: str) -> str:
    if found := re.match(r'invalid (?:connection option|URI query parameter):? "(\w+)"', message):
        for name, advice in _EQUIVALENTS.items():
            if name.lower() == found[1].lower():
                return f"libpq has no parameter {name!r}; in its place, {advice}"
        close = difflib.get_close_matches(found[1].lower(), _KEYWORDS, n=1, cutoff=0.7)
        guess = f"; did you mean {close[0]!r}?" if close else ", and gpool's own are keywords."
        return f"one of its parameters is not libpq's{guess} {_FORMS}; {_ESCAPE_HINT}"
    own_words = _OWN_WORDS.match(message)
    assert own_words is not None
    cut = " (not shown)" if own_words.end() < len(message) else ""
    return f"{own_words[0].strip()}{cut}. {_FORMS}; {_ESCAPE_HINT}"


def expand(params: Params, defaults: Mapping[str, str]) -> Params:
    """Add what the service file, the environment and gpool's defaults say."""
    # libpq merges these only when it connects. A bad value stops it just after, before any I/O.
    probe = pq.PGconn.connect_start(make_conninfo("", **params | {"gssencmode": "?"}).encode())
    merged = {o.keyword.decode(): o.val.decode() for o in probe.info if o.val}
    probe.finish()
    wanted = ["host", "hostaddr", "port", "user", "dbname", "options", "connect_timeout"]
    wanted += ["target_session_attrs", "load_balance_hosts", *_KEEPALIVES, *defaults]
    found = {key: merged[key] for key in wanted if key in merged}
    return {**_KEEPALIVES, **defaults, **params, **found}


def each_host(params: Params) -> Iterator[Params]:
    """Yield a copy for each host, in the order that libpq would try them."""
    lists = {key: params[key].split(",") for key in ("host", "hostaddr", "port") if params.get(key)}
    count = max(len(lists.get("host", "-")), len(lists.get("hostaddr", "-")))
    if len(lists.get("port", "")) == 1:
        lists["port"] *= count
    if any(len(values) != count for values in lists.values()):
        raise InvalidConfigError("conninfo must list as many hosts as ports and hostaddrs")
    hosts = [params | {key: lists[key][i].strip() for key in lists} for i in range(count)]
    if params.get("load_balance_hosts") == "random":
        random.shuffle(hosts)
    if params.get("target_session_attrs") == "prefer-standby":
        for role in ("standby", "any"):
            yield from (host | {"target_session_attrs": role} for host in hosts)
    else:
        yield from hosts
