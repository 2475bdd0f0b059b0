"""Identifiers and table names. Each part is taken exactly, and quoted on its own."""

import re
from typing import NamedTuple

from ..._api.errors import InvalidConfigError

# "users", "public.users", 'public."My.Table"' or ("public", "My.Table").
Table = str | tuple[str, str]

_MAX_NAME_BYTES = 63
_PART = r'\s*+(?:"((?:[^"]|"")*+)"\s*+|([^".]*+))'
_TABLE = re.compile(rf"{_PART}(?:(\.){_PART})?")


def check_name(name: object, what: str = "name") -> str:
    """Refuse a name that libpq or the server would silently cut short."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidConfigError(f"a {what} must be a non-empty str without NUL, not {name!r:.80}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidConfigError(f"the {what} {name!r:.80} is not valid Unicode") from None
    if size > _MAX_NAME_BYTES:
        raise InvalidConfigError(
            f"the {what} {name!r:.80} has {size} bytes; PostgreSQL's limit is {_MAX_NAME_BYTES}"
        )
    return name


def quote(name: object, what: str = "name") -> str:
    return '"' + check_name(name, what).replace('"', '""') + '"'


def schema_name(name: object) -> str:
    """Read a name that may be in double quotes, as in a table's. Any other is taken exactly."""
    if isinstance(name, str) and (found := re.fullmatch(_PART, name)) and found[1] is not None:
        name = _unquote(found[1], "")
    return check_name(name, "schema name")


class TableName(NamedTuple):
    schema: str | None  # None leaves it to the search path.
    name: str

    @classmethod
    def parse(cls, table: object) -> "TableName":
        if isinstance(table, tuple) and len(table) == 2:
            return cls(check_name(table[0], "schema name"), check_name(table[1], "table name"))
        if not isinstance(table, str) or not (found := _TABLE.fullmatch(table)):
            raise InvalidConfigError(
                f"cannot read {table!r:.160} as a table: write 'users', 'public.users', or "
                "('public', 'My.Table') when a name holds dots or quotes"
            )
        first = _unquote(found[1], found[2])
        if found[3] is None:
            return cls(None, check_name(first, "table name"))
        return cls.parse((first, _unquote(found[4], found[5])))

    @property
    def quoted(self) -> str:
        return ".".join(quote(part) for part in self if part is not None)

    def __str__(self) -> str:
        """The shortest form that `parse` reads back."""
        parts = (part for part in self if part is not None)
        return ".".join(quote(p) if re.search(r'[".]|^\s|\s$', p) else p for p in parts)


def _unquote(quoted: str | None, bare: str) -> str:
    return bare.rstrip() if quoted is None else quoted.replace('""', '"')
