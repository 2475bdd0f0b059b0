"""The URLs of NATS servers, as users give them. No I/O."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .. import InvalidConfigError
from .._util.redaction import Url, split_url

_FORM = "nats://user:password@host:port"
_LOGIN = re.compile(r"(?<=://).*@")


class Servers:
    """URLs with their login taken out, since nats-py would send `%40` as it stands."""

    def __init__(self, servers: str | Iterable[str]) -> None:
        given = servers.split(",") if isinstance(servers, str) else servers or ()
        urls = [each.strip() if isinstance(each, str) else "" for each in given]
        if not (urls and all(urls)):
            raise InvalidConfigError("servers must be one URL or several, such as nats://host:4222")
        self.urls = [url if "://" in url else f"nats://{url}" for url in urls]
        logins = [_login_of(split_url(url, _FORM)) for url in self.urls]
        self._login: dict[str, str] = {}
        if all(login == logins[0] for login in logins):
            self._login = logins[0]
            self.urls = [_LOGIN.sub("", url, count=1) for url in self.urls]
        elif any(re.search("%[0-9A-Fa-f]{2}.*@", url) for url in self.urls):
            raise InvalidConfigError(
                "a login with a % escape must be the same in every URL. "
                "Or give it once, as user= and password="
            )

    def with_login(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A login among the options comes before that of the URLs."""
        if any(options.get(name) is not None for name in ("password", "token")):
            return options
        return {**options, **self._login}


def _login_of(url: Url) -> dict[str, str]:
    if url.password is None:
        return {"token": url.user} if url.user else {}
    return {"user": url.user or "", "password": url.password.decode(errors="replace")}
