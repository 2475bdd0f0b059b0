"""Installing, finding and calling the event triggers in `tracking.sql`."""

from collections.abc import Collection
from importlib.resources import files

from psycopg import errors

from ...cdc import LSN, ServerConfigError
from .._catalog.queries import array, query, require_version
from .._wire.link import Link
from .announcements import Installation, tracking_missing

# The schema and all in it must belong to a superuser, or to whoever was allowed to make the
# triggers. Hosted servers allow that to a role which is not a superuser. A copy that was restored
# without its data has no secret.
_IS_INTACT = """(
  SELECT count(*) = 4 AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_namespace n, pg_catalog.pg_roles r
    WHERE n.nspname = 'gpool_tracking' AND NOT r.rolsuper AND r.oid <> min(e.evtowner)
      AND r.oid IN (SELECT n.nspowner
        UNION SELECT proowner FROM pg_catalog.pg_proc WHERE pronamespace = n.oid
        UNION SELECT relowner FROM pg_catalog.pg_class WHERE relnamespace = n.oid))
  FROM pg_catalog.pg_event_trigger e JOIN pg_catalog.pg_proc f ON f.oid = e.evtfoid
  JOIN pg_catalog.pg_namespace s ON s.oid = f.pronamespace
  WHERE s.nspname = 'gpool_tracking' AND e.evtenabled = 'A'
    AND EXISTS (SELECT FROM pg_catalog.pg_class
      WHERE relname = 'installation' AND relnamespace = s.oid AND relispopulated)
    AND pg_catalog.obj_description(s.oid, 'pg_namespace') = 'gpool schema tracking, version 1')"""

# A single statement, so that it is all or nothing however it is run.
_FRAME = """\
DO $frame$
DECLARE
  path text := pg_catalog.current_setting('search_path');
  existing record;
  intact bool;
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
PERFORM pg_advisory_xact_lock(hashtext('gpool tracking'), 0);
SELECT r.rolname, r.rolsuper, obj_description(n.oid, 'pg_namespace') AS version INTO existing
FROM pg_namespace n JOIN pg_roles r ON r.oid = n.nspowner WHERE n.nspname = 'gpool_tracking';
IF NOT (existing.rolsuper OR existing.rolname = current_user) THEN
  RAISE duplicate_schema USING MESSAGE = format(
    'the schema gpool_tracking belongs to the ordinary role %I: drop or rename it',
    existing.rolname);
END IF;
intact := {intact};
{body}
PERFORM set_config('search_path', path, true);
END $frame$;
"""

_DROP = """\
DROP EVENT TRIGGER IF EXISTS gpool_tracking_end;
DROP EVENT TRIGGER IF EXISTS gpool_tracking_drop;
DROP EVENT TRIGGER IF EXISTS gpool_tracking_rewrite;
DROP EVENT TRIGGER IF EXISTS gpool_tracking_start;
DROP SCHEMA IF EXISTS gpool_tracking CASCADE;"""

_INSTALL = """\
IF NOT intact THEN
IF existing.rolname IS NOT NULL THEN
  IF existing.version IS DISTINCT FROM 'gpool schema tracking, version 1' THEN
    RAISE duplicate_schema USING MESSAGE = format(
      'the schema gpool_tracking is not version 1 of gpool''s, but %L: upgrade gpool, or remove it',
      existing.version);
  END IF;
{drop}
END IF;
EXECUTE $script$
{script}$script$;
END IF;"""

_REMOVE = f"""\
IF intact THEN
  PERFORM gpool_tracking.emit(jsonb_build_object('removed', true));
END IF;
{_DROP}"""


def schema_tracking_sql(*, remove: bool = False) -> str:
    """Return the SQL that installs what `schema_changes=True` needs, or with `remove`, undoes it.

    It is one statement, for a superuser to run in the source database. Running it again does
    no harm.
    """
    script = _read("tracking.sql").replace("-- include describing.sql\n", _read("describing.sql"))
    body = _REMOVE if remove else _INSTALL.format(drop=_DROP, script=script)
    return _FRAME.format(intact=_IS_INTACT, body=body)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


async def is_intact(link: Link) -> bool:
    [(intact,)] = await query(link, f"SELECT {_IS_INTACT}")
    return bool(intact)


async def install(link: Link) -> None:
    require_version(link, 14, "change data capture")
    if await is_intact(link):
        return
    try:
        await query(link, f"BEGIN ISOLATION LEVEL READ COMMITTED; {schema_tracking_sql()} COMMIT")
    except (errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction) as error:
        raise ServerConfigError(
            f"schema_changes=True needs event triggers, and cannot install them: "
            f"{error.diag.message_primary}. Have a superuser run the SQL from "
            "gpool.postgres.schema_tracking_sql() in this database, on the primary"
        ) from error
    except errors.DuplicateSchema as error:
        raise ServerConfigError(str(error.diag.message_primary)) from error


async def find(link: Link) -> Installation:
    if not await is_intact(link):
        raise tracking_missing()
    for inner_key, outer_key, number, lsn in await query(
        link, "SELECT * FROM gpool_tracking.secret()"
    ):
        return Installation(inner_key, outer_key, number, LSN(lsn))
    raise ServerConfigError(
        "this role may not read the secret of schema tracking. Give it REPLICATION, or run "
        "GRANT SELECT ON gpool_tracking.installation TO it"
    )


def _oids(oids: Collection[int] | None) -> str:
    return "NULL" if oids is None else f"'{array(oids)}'"


async def catch_up(link: Link, oids: Collection[int] | None) -> bool:
    """Announce what the triggers missed of these tables, or of all. Say whether that worked."""
    call = f"SELECT gpool_tracking.catch_up({_oids(oids)})"
    try:
        await query(link, f"BEGIN ISOLATION LEVEL READ COMMITTED; {call}; COMMIT")
    except (errors.LockNotAvailable, errors.DeadlockDetected, errors.UniqueViolation):
        # A migration is under way.
        await query(link, "ROLLBACK")
        return False
    except errors.ReadOnlySqlTransaction as error:
        raise ServerConfigError(
            "schema_changes=True must write to the primary: point control_conninfo at it"
        ) from error
    return True


async def last_announced(link: Link, oids: Collection[int] | None) -> int | None:
    """Return a number that changes with each announcement of these tables.

    It is `None` if, in the link's snapshot, one of them is not as it was last announced.
    """
    [(number,)] = await query(link, f"SELECT gpool_tracking.last_announced({_oids(oids)})")
    return None if number is None else int(number)


async def departures(link: Link, publication: str) -> list[tuple[str, str]]:
    """Return the names that have ever left the publication."""
    sql = "SELECT schema_name, table_name FROM gpool_tracking.departures WHERE publication = {}"
    return sorted((schema, table) for schema, table in await query(link, sql, publication))
