"""Which statements may run on a session that other callers are using too.

This catches mistakes, and is no defence against someone who means harm: any function can change
its session, and the SQL does not show that.
"""

from functools import lru_cache

import psycopg

from . import sqltext

_CHANGE_THE_SESSION = frozenset(
    {
        "set_config",
        "pg_advisory_lock",
        "pg_advisory_lock_shared",
        "pg_try_advisory_lock",
        "pg_try_advisory_lock_shared",
        "pg_advisory_unlock",
        "pg_advisory_unlock_shared",
        "pg_advisory_unlock_all",
    }
)


@lru_cache(maxsize=512)
def check_stands_alone(sql: str) -> None:
    if problem := _problem(sql):
        raise psycopg.ProgrammingError(
            f"pool.multiplexed cannot run {problem}, because its callers share a session. Use the "
            "ordinary call, such as pool.execute(...), or a connection from pool.acquire()"
        )


def _problem(sql: str) -> str:
    if not sqltext.is_planned(sql):
        return "anything but SELECT, INSERT, UPDATE, DELETE, MERGE, WITH, VALUES and TABLE"
    earlier = last = ""
    for token in sqltext.tokens(sql):
        word = token[0].lower()
        if last == ";" != word:
            return "several statements in one call"
        if word == "(" and (function := last.strip('"')) in _CHANGE_THE_SESSION:
            return f"{function}()"
        if word == "into" and last not in ("insert", "merge", "as"):
            return "SELECT INTO"
        if word.strip('"') == "pg_settings" and "update" in (earlier, last):
            return "UPDATE pg_settings, which is a SET"
        if word != "only":
            earlier, last = last, word
    return ""
