"""Reading a `mysql://` URL. No message here quotes a part that could be a password."""

import os
import re
import ssl
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from .._api.errors import InvalidConfigError
from .._util import checks
from .._util.redaction import split_url

_FORM = "mysql://user:password@host:port/database"

_PARAMETERS = ("ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "unix-socket", "charset")
_HOOK_PARAMETERS = ("host", "port", "unix_socket", "user", "password", "database")
_OTHER_NAMES = {"sslmode": "ssl-mode", "socket": "unix-socket"}
_MODES = ("disabled", "preferred", "required", "verify-ca", "verify-identity")
_LIBPQ_MODES = {
    "disable": "disabled",
    "prefer": "preferred",
    "require": "required",
    "verify-full": "verify-identity",
}


@dataclass(frozen=True, kw_only=True)
class Target:
    host: str
    port: int
    unix_socket: str | None
    user: str | None
    password: bytes = field(repr=False)
    database: str | None
    tls: ssl.SSLContext | None
    tls_required: bool

    @property
    def label(self) -> str:
        return self.unix_socket or f"{self.host} port {self.port}"

    def params(self) -> dict[str, str]:
        """Return what `before_connect` gets to edit. What the URL does not give is left out."""
        params = {
            "host": self.host,
            "port": str(self.port),
            "unix_socket": self.unix_socket,
            "user": self.user,
            "password": self.password.decode(errors="surrogateescape"),
            "database": self.database,
        }
        return {name: value for name, value in params.items() if value}

    def with_params(self, params: dict[str, str]) -> "Target":
        checks.reject_unknown(params, _HOOK_PARAMETERS, "parameter from before_connect")
        for name, value in params.items():
            if not isinstance(value, int | str if name == "port" else str):
                raise InvalidConfigError(
                    f"before_connect must set params[{name!r}] to a str, not {type(value).__name__}"
                )
        if not str(port := params.get("port", 3306)).isdecimal():
            raise InvalidConfigError("before_connect must set params['port'] to a number")
        return replace(
            self,
            host=params.get("host", "localhost"),
            port=int(port),
            unix_socket=params.get("unix_socket"),
            user=params.get("user"),
            password=params.get("password", "").encode(errors="surrogateescape"),
            database=params.get("database"),
        )


def parse(url: object) -> Target:
    if not isinstance(url, str) or not re.match(r"\s*(mysql|mariadb)(\+\w+)?://", url, re.I):
        raise InvalidConfigError(f'vendor="mysql" needs a URL, with no quotes around it: {_FORM}')
    parts = split_url(url, _FORM)
    given = _read_parameters(parts.query)
    if given.get("charset", "utf8mb4").lower() != "utf8mb4":
        raise InvalidConfigError("the charset is always utf8mb4, which holds every str")
    mode = _read_mode(given)
    unix_socket = given.get("unix-socket")
    return Target(
        host=parts.host or "localhost",
        port=parts.port or 3306,
        unix_socket=unix_socket and os.path.abspath(os.path.expanduser(unix_socket)),
        user=parts.user,
        password=parts.password or b"",
        database=unquote(parts.path.strip("/")) or None,
        tls=None if mode == "disabled" else _tls_context(mode, given),
        tls_required=mode not in ("disabled", "preferred"),
    )


def _read_parameters(query: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = map(unquote, pair.partition("="))
        name = name.lower().replace("_", "-")
        name = _OTHER_NAMES.get(name, name)
        if name.startswith(("ssl", "tls", "usessl")) and name not in _PARAMETERS:
            raise InvalidConfigError(
                f"unknown URL parameter {name!r}; TLS is set by ssl-mode ({', '.join(_MODES)}), "
                "ssl-ca, ssl-cert and ssl-key"
            )
        checks.reject_unknown([name], _PARAMETERS, "URL parameter")
        if name in given or not value:
            raise InvalidConfigError(f"the URL parameter {name!r} must have one value")
        given[name] = value
    return given


def _read_mode(given: dict[str, str]) -> str:
    mode = given.get("ssl-mode", "").lower().replace("_", "-")
    mode = _LIBPQ_MODES.get(mode, mode)
    if mode:
        checks.reject_unknown([mode], _MODES, "ssl-mode")
    files = [name for name in ("ssl-ca", "ssl-cert", "ssl-key") if name in given]
    if mode == "disabled" and files:
        raise InvalidConfigError(f"{files[0]} has no use with ssl-mode=disabled")
    if "ssl-key" in given and "ssl-cert" not in given:
        raise InvalidConfigError("ssl-key needs ssl-cert")
    if mode == "verify-ca" and "ssl-ca" not in given:
        raise InvalidConfigError(
            "ssl-mode=verify-ca needs ssl-ca. To trust the system's authorities, which sign for "
            "anyone, the name must be checked too: use ssl-mode=verify-identity"
        )
    if "ssl-ca" in given and mode != "verify-identity":
        return "verify-ca"  # Whoever names an authority expects it to be used.
    return mode or ("required" if files else "disabled" if "unix-socket" in given else "preferred")


def _tls_context(mode: str, given: dict[str, str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify-identity"
    paths = {name: os.path.expanduser(value) for name, value in given.items()}
    name = "ssl-ca"
    try:
        if name in paths:
            context.load_verify_locations(paths[name])
        elif mode == "verify-identity":
            context.load_default_certs()
        else:
            context.verify_mode = ssl.CERT_NONE
        if (name := "ssl-cert") in paths:
            # With no password given, an encrypted key would make OpenSSL prompt on the terminal.
            context.load_cert_chain(paths[name], paths.get("ssl-key"), password="")
    except OSError as error:
        files = given[name] if name == "ssl-ca" else f"{given[name]} with its unencrypted key"
        raise InvalidConfigError(f"cannot load {name} {files}: {error}") from error
    return context
