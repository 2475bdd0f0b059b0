"""Turning the first argument of a SQLite pool into a URI that means the same to each connection.

SQLite opens a new, empty database for almost any name that it is given, so a slip is not an
error to it. And a relative path would lead elsewhere once the program has changed directory.
"""

import os
import re
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from .._api.errors import InvalidConfigError
from .._util.redaction import holds_password

# How other drivers and languages name a database, and how a URI's parameters look.
_PAIRS = re.compile(r"jdbc:|(?:data ?source|filename|database|dbname|server|host)\s*=", re.I)
_PARAMETERS = re.compile(r"[?;]\w+=")


class Location(NamedTuple):
    uri: str
    label: str
    in_memory: bool  # If so, the database lasts only while some connection has it open.


def locate(database: object) -> Location:
    if not isinstance(database, str | os.PathLike):
        raise InvalidConfigError(f"a SQLite database is a path, not {type(database).__name__}")
    name = os.fsdecode(database).strip()
    if not name or "\0" in name:
        raise InvalidConfigError('vendor="sqlite" needs a path, a file: URI or ":memory:"')
    if name.lower() == ":memory:":
        return _new_memory()
    if name.lower().startswith("file:"):
        return _from_uri(name)
    if url := re.match(r"((?:jdbc:)?[\w+]{2,}://|(?:jdbc:)?sqlite3?:)", name, re.IGNORECASE):
        _refuse_unless_there(name, f"not a URL that starts with {url[1]}")
    elif name[0] == name[-1] and name[0] in "'\"":
        raise InvalidConfigError("the path has quotes around it: leave them out")
    elif holds_password(name) or _PAIRS.match(name):
        _refuse_unless_there(name, "not a connection string. SQLite has no users or passwords")
    elif _PARAMETERS.search(name):
        _refuse_unless_there(name, "and only a URI has parameters, as in file:app.db?mode=ro")
    path = Path(name).expanduser().absolute()
    return Location(path.as_uri(), _label(name, str(path)), False)


def _refuse_unless_there(name: str, why: str) -> None:
    """A database that does have such a name stays usable. An empty file is an earlier slip."""
    if not (os.path.isfile(path := os.path.expanduser(name)) and os.path.getsize(path)):
        raise InvalidConfigError(
            f'vendor="sqlite" takes a path or a file: URI, {why}. '
            "For a new file of just this name, percent-encode it in a file: URI"
        )


def _label(given: str, place: str) -> str:
    return "the database" if holds_password(given) or holds_password(place) else place


def _from_uri(uri: str) -> Location:
    # urlsplit's own errors quote the host, so it is looked at first.
    if not re.match(r"(?i)file:(?!//)|file://(?:localhost)?(?:[/?#]|$)", uri):
        raise InvalidConfigError(
            "in a file: URI, what follows // is a host: write file:relative or file:///absolute"
        )
    parts = urlsplit(uri)
    path, options = unquote(parts.path), dict(parse_qsl(parts.query))
    if any(map(holds_password, options.values())):  # SQLite quotes a value that it does not know.
        raise InvalidConfigError("a parameter of the URI runs on into others: join them with &")
    if parts.fragment:
        raise InvalidConfigError("SQLite would ignore what follows # in a URI: write it as %23")
    memdb = options.get("vfs") == "memdb"
    if memdb or path in ("", ":memory:") or options.get("mode") == "memory":
        shared = path.startswith("/") if memdb else path and options.get("cache") == "shared"
        return Location(f"file:{uri[5:]}", _label(path, uri), True) if shared else _new_memory()
    whole = str(Path(path).expanduser().absolute())
    return Location(f"file://{quote(whole)}?{parts.query}", _label(path, whole), False)


def _new_memory() -> Location:
    """A plain `:memory:` is a separate database on each connection. This one they share."""
    return Location(f"file:/gpool-{uuid.uuid4().hex}?vfs=memdb", ":memory:", True)
