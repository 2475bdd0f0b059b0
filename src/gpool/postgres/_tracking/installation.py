"""Installing, upgrading, finding and removing the objects in `sql/`."""

from importlib.resources import files

from psycopg import errors

from ...cdc import LSN, ServerConfigError
from .._catalog.queries import query, require_version
from .._wire.link import Link
from .announcements import Installation

# The version that is installed and whole, or NULL. The schema and all in it must belong to a
# superuser, or to whoever was allowed to make the triggers. Hosted servers allow that to a role
# which is not a superuser. A copy that was restored without its data has no secret.
_INTACT_VERSION = """(
  SELECT min(v.version)
  FROM pg_catalog.pg_event_trigger e JOIN pg_catalog.pg_proc f ON f.oid = e.evtfoid
  JOIN pg_catalog.pg_namespace s ON s.oid = f.pronamespace
  JOIN (VALUES (1, 4, 1), (2, 3, 3)) v(version, triggers, views) ON
    pg_catalog.obj_description(s.oid, 'pg_namespace')
      = 'gpool schema tracking, version ' || v.version
  WHERE s.nspname = 'gpool_tracking' AND e.evtenabled = 'A' AND v.views = (
    SELECT count(*) FROM pg_catalog.pg_class WHERE relnamespace = s.oid AND relispopulated
      AND relname IN ('installation', 'memories', 'names'))
  HAVING count(*) = min(v.triggers) AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_namespace n, LATERAL (SELECT n.nspowner
      UNION SELECT proowner FROM pg_catalog.pg_proc WHERE pronamespace = n.oid
      UNION SELECT relowner FROM pg_catalog.pg_class WHERE relnamespace = n.oid) owners(oid)
    WHERE n.nspname = 'gpool_tracking' AND owners.oid <> min(e.evtowner)
      AND NOT (SELECT rolsuper FROM pg_catalog.pg_roles r WHERE r.oid = owners.oid)))"""

# A single statement, so that it is all or nothing however it is run.
_FRAME = """\
DO $frame$
DECLARE
  path text := pg_catalog.current_setting('search_path');
  patience text := pg_catalog.current_setting('lock_timeout');
  existing record;
  intact int;
  baseline jsonb;
  past_names jsonb;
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
IF intact IS DISTINCT FROM 2 THEN
IF intact = 1 THEN
{leave_version_1}
ELSE
  IF existing.rolname IS NOT NULL THEN
    IF coalesce(existing.version, '') !~ '^gpool schema tracking, version [12]$' THEN
      RAISE duplicate_schema USING MESSAGE = format(
        'the schema gpool_tracking is not one that this gpool knows, but %L: upgrade gpool, '
        'or remove it', existing.version);
    END IF;
{drop}
  END IF;
EXECUTE $script$
{key}$script$;
END IF;
EXECUTE $script$
{script}$script$;
IF intact = 1 THEN
{enter_version_2}
END IF;
END IF;"""

_REMOVE = f"""\
IF intact IS NOT NULL THEN
  PERFORM gpool_tracking.emit(jsonb_build_object('removed', true));
END IF;
{_DROP}"""


def schema_tracking_sql(*, remove: bool = False) -> str:
    """Return the SQL that installs what `schema_changes=True` needs, or with `remove`, undoes it.

    It is one statement, for a superuser to run in the source database. Running it again does
    no harm. It upgrades version 1 to version 2, and `remove` removes either.
    """
    if remove:
        return _FRAME.format(intact=_INTACT_VERSION, body=_REMOVE)
    body = _INSTALL.format(
        drop=_DROP,
        key=_read("key"),
        script="\n".join(map(_read, ["describing", "triggers", "subscribing", "finishing"])),
        leave_version_1=_read("leaving_version_1"),
        enter_version_2=_read("entering_version_2"),
    )
    return _FRAME.format(intact=_INTACT_VERSION, body=body)


def _read(name: str) -> str:
    return files(__package__).joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")


async def intact_version(link: Link) -> int | None:
    [(version,)] = await query(link, f"SELECT {_INTACT_VERSION}")
    return version and int(version)


async def install(link: Link) -> int:
    """Install the triggers if they are missing, and return their version. This never upgrades."""
    require_version(link, 14, "change data capture")
    if version := await intact_version(link):
        return version
    # The lock keeps an older gpool from installing version 1 after this look and before the script.
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    await query(link, f"{begin}; SELECT pg_advisory_xact_lock(hashtext('gpool tracking'), 0)")
    version = await intact_version(link)
    try:
        await query(link, "COMMIT" if version else f"{schema_tracking_sql()} COMMIT")
    except (errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction) as error:
        raise ServerConfigError(
            f"schema_changes=True needs event triggers, and cannot install them: "
            f"{error.diag.message_primary}. Have a superuser run the SQL from "
            "gpool.postgres.schema_tracking_sql() in this database, on the primary"
        ) from error
    except errors.DuplicateSchema as error:
        raise ServerConfigError(str(error.diag.message_primary)) from error
    return version or 2


async def read_secret(link: Link) -> Installation | None:
    """Return `None` if the link's role may not read it."""
    for inner_key, outer_key, number, lsn in await query(
        link, "SELECT * FROM gpool_tracking.secret()"
    ):
        return Installation(inner_key, outer_key, number, LSN(lsn))
    return None
