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

from ..._errors import InvalidConfigError

Params = dict[str, str]

# How a URL arrives from a .env file, a shell or a cloud console.
_LEAD_IN = re.compile(r"""^(?:(?:export\s+)?[A-Z_][A-Z0-9_]*\s*=\s*|psql\s+)(?=["']|postgres)""")
_SCHEME = re.compile(r"^(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_ESCAPE_HINT = "in a URL, percent-encode any of @ : / ? # % and spaces in the user or password"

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
    # The bare "@" of a password ends up in the host or the path, where errors would show it.
    if re.match(r"postgresql://([^/?]*@[^/?]*@|[^/?@]*:[^/?@]*/[^?]*@)", cleaned):
        raise InvalidConfigError(f"{option} is ambiguous: {_ESCAPE_HINT}")
    try:
        params = {key: str(value) for key, value in conninfo_to_dict(cleaned).items()}
    except psycopg.ProgrammingError as error:
        problem = _without_secrets(str(error))
    else:
        if re.fullmatch(r"[\d,\s]*", params.get("port", "")):
            return params
        problem = f"the port is not a number; {_ESCAPE_HINT}"
    raise InvalidConfigError(f"{option} is malformed: {problem}")


def _without_secrets(message: str) -> str:
    if found := re.match(r'invalid (connection option|URI query parameter):? "(\w+)"', message):
        keywords = [option.keyword.decode() for option in pq.Conninfo.parse(b"")]
        if close := difflib.get_close_matches(found[2].lower(), keywords, n=1, cutoff=0.7):
            return f"libpq has no parameter {found[2]!r}; did you mean {close[0]!r}?"
        if found[1].startswith("URI"):
            return f"libpq has no parameter {found[2]!r}; remove it from the URL"
    message = re.sub(r'"([]=])"', r"'\1'", message)  # libpq's own quoted marks are no secret.
    message = re.sub(r'(?s)".*"', "...", message).strip()
    return (
        f"{message}. Write postgresql://user:password@host:5432/database or "
        f"host=... user=... dbname=...; {_ESCAPE_HINT}"
    )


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
