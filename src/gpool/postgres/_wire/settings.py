"""Server settings that travel in the start-up packet, and the two ways in which they can fail."""

import os
import re
from collections.abc import Mapping

from psycopg import pq
from psycopg.pq.abc import PGconn

from ..._api.errors import InvalidConfigError
from .conninfo import Params

# libpq sends these variables as parameters of their own, which the server applies after ours.
_FROM_ENVIRONMENT = {"timezone": "PGTZ", "datestyle": "PGDATESTYLE", "geqo": "PGGEQO"}
_REASSERT = b"""
SELECT pg_catalog.set_config(name, %s, false) FROM pg_catalog.pg_settings
WHERE pg_catalog.lower(name) = %s AND source = 'client';
"""


def with_settings(params: Params, settings: Mapping[str, str]) -> Params:
    """Add server settings, after the user's own `options` so that these win."""
    params, options = dict(params), [params.get("options", "")]
    for name, value in settings.items():
        if name.lower() in ("application_name", "client_encoding"):
            params[name.lower()] = value  # Poolers accept these two, but may refuse `options`.
        else:
            options.append("-c " + re.sub(r"([\\\s])", r"\\\1", f"{name}={value}"))
    if any(options):
        params["options"] = " ".join(options).lstrip()
    return params


def reassertion(pgconn: PGconn, settings: Mapping[str, str]) -> bytes:
    """Return a script that sets again what the environment overrode. It is usually empty.

    libpq cannot be told to ignore its environment, so the script is needed after connecting
    and after each RESET. It leaves alone a value that the session has SET for itself.
    """
    quote = pq.Escaping(pgconn).escape_literal
    return b"".join(
        _REASSERT % (quote(value.encode()), quote(name.lower().encode()))
        for name, value in settings.items()
        if _FROM_ENVIRONMENT.get(name.lower(), "") in os.environ
    )


def check_encoding(pgconn: PGconn, params: Params) -> None:
    """The server does not convert the start-up packet, so it would misread our UTF-8."""
    encoding = (pgconn.parameter_status(b"server_encoding") or b"UTF8").decode()
    if encoding not in ("UTF8", "SQL_ASCII") and not params.get("options", "").isascii():
        raise InvalidConfigError(
            f"this database's encoding is {encoding}, in which the server would garble the "
            "non-ASCII text in `settings` or `options`. Give that setting to a transaction, or "
            "SET it in after_connect"
        )
