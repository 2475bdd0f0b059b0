"""Keeping passwords out of messages, by one rule for every database and broker.

A password is taken out of an address before any driver sees it. What is left, such as the host
and the database, does appear in messages: in ours, in the driver's, and in the server's. We can
edit only our own. So if one of those parts looks as though a password has slipped into it, the
address is refused, by a message that quotes none of it and has no other exception attached.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from .._api.errors import InvalidConfigError

_NAMED = re.compile(r"(?:password|passwd|\bpwd|\bpass)\s*=", re.IGNORECASE)
# As in user:password@host. One letter before the colon is a drive, on Windows.
_BEFORE_A_HOST = re.compile(r"""[\s"']*+(?:[\w.+-]{2,}+:|(?>.*?://)).*@""", re.DOTALL)
_ESCAPE = "in a user name or password, write / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D"


def names_password(text: str) -> bool:
    """Whether the text has `password=`, or another driver's word for that."""
    return _NAMED.search(text) is not None


def holds_password(text: str) -> bool:
    """Whether text that should be a plain name or path seems to have a password in it."""
    return names_password(text) or _BEFORE_A_HOST.match(text) is not None


def is_more_than_hosts(text: str) -> bool:
    """Whether a host, or a list of hosts and ports, has characters that none can have."""
    return re.search("[@;=&]", text) is not None


def shown(value: object) -> str:
    """Return `repr(value)` for a message, unless that might show a password."""
    text = repr(value)
    return "(not shown, as it may hold a password)" if holds_password(text) else text


@dataclass(frozen=True, kw_only=True)
class Url:
    """The parts of a URL. All but `path` and `query` have been percent-decoded."""

    scheme: str
    user: str | None = field(repr=False)  # Without a password, NATS takes this for a token.
    password: bytes | None = field(repr=False)
    host: str | None  # An IPv6 address has no brackets.
    port: int | None
    path: str
    query: str = field(repr=False)  # Its names and values may be shown, but not `password`'s.


def split_url(url: str, form: str) -> Url:
    """Take a URL apart, or refuse it if part of its password could be taken for something else.

    `form` is an example for the message, such as `nats://user:password@host:port`.
    """
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:
        parts = None  # Raised below, so that the original error, which quotes it, is not attached.
    if parts is None or "@" in parts.path + parts.query or "#" in url or port == 0:
        raise InvalidConfigError(
            f"the URL is not of the form {form}: {_ESCAPE}; after the host, write @ as %40"
        )
    values = [pair.partition("=")[2] for pair in parts.query.split("&")]
    if is_more_than_hosts(parts.netloc.rpartition("@")[2]) or any(
        map(names_password, [parts.username or "", parts.path, *values])
    ):
        raise InvalidConfigError(
            f"the URL is not of the form {form}: one of its parts runs on into other parameters. "
            "The password goes before the host, and parameters follow a ? and are joined by &"
        )
    return Url(
        scheme=parts.scheme,
        user=unquote(parts.username or "") or None,
        password=None if parts.password is None else unquote_to_bytes(parts.password),
        host=unquote(parts.hostname or "") or None,
        port=port,
        path=parts.path,
        query=parts.query,
    )
