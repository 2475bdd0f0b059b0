"""Finding PostgreSQL's server programs, and an account to run them."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._api.errors import Error

_USUAL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/local/pgsql/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)


def find_programs() -> Path:
    """Return the folder that holds `initdb`, `pg_ctl` and `postgres`."""
    if chosen := os.environ.get("GPOOL_PG_BIN"):
        if not _is_complete(Path(chosen)):
            raise Error(f"GPOOL_PG_BIN is {chosen!r}, which has no initdb, pg_ctl and postgres")
        return Path(chosen).absolute()
    for folder in filter(_is_complete, _candidates()):
        return folder
    raise Error(
        "cannot find PostgreSQL's server programs: install them (`apt-get install postgresql`, "
        "`brew install postgresql`), or set GPOOL_PG_BIN to the folder that holds initdb"
    )


def _is_complete(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("initdb", "pg_ctl", "postgres"))


def _candidates() -> Iterator[Path]:
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if answer.returncode == 0:
            yield Path(answer.stdout.strip())
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    for pattern in _USUAL_FOLDERS:
        yield from map(Path, sorted(glob.glob(pattern), key=_version, reverse=True))


def _version(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder)]


def unprivileged() -> dict[str, Any]:
    """Return the `subprocess` arguments that leave root, as which PostgreSQL will not run."""
    if os.geteuid() != 0:
        return {}
    import pwd  # Not on every system, and this module should import on all.

    account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
