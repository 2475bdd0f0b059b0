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
    if url := re.match(r"([\w+]{2,}://|sqlite3?:)", name, re.IGNORECASE):
        raise InvalidConfigError(
            f'vendor="sqlite" takes a path or a file: URI, not a URL that starts with {url[1]}'
        )
    if name[0] == name[-1] and name[0] in "'\"":
        raise InvalidConfigError(f"the path {name} has quotes around it: leave them out")
    path = Path(name).expanduser().absolute()
    return Location(path.as_uri(), str(path), False)


def _from_uri(uri: str) -> Location:
    parts = urlsplit(uri)
    path, options = unquote(parts.path), dict(parse_qsl(parts.query))
    if parts.netloc not in ("", "localhost"):
        raise InvalidConfigError(
            "in a file: URI, what follows // is a host: write file:relative or file:///absolute"
        )
    if parts.fragment:
        raise InvalidConfigError("SQLite would ignore what follows # in a URI: write it as %23")
    memdb = options.get("vfs") == "memdb"
    if memdb or path in ("", ":memory:") or options.get("mode") == "memory":
        shared = path.startswith("/") if memdb else path and options.get("cache") == "shared"
        return Location(f"file:{uri[5:]}", uri, True) if shared else _new_memory()
    path = str(Path(path).expanduser().absolute())
    return Location(f"file://{quote(path)}?{parts.query}", path, False)


def _new_memory() -> Location:
    """A plain `:memory:` is a separate database on each connection. This one they share."""
    return Location(f"file:/gpool-{uuid.uuid4().hex}?vfs=memdb", ":memory:", True)
