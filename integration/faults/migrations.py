"""Random migrations, between and inside transactions that write to the same tables.

The tables live in two schemas. One is published whole, where the server can do that, and the
other's tables are published one by one. Each step is drawn for a table as it is at that moment.
Two tasks run at once, so a step can be refused, and then its transaction rolls back.
"""

import itertools
import random
from contextlib import suppress
from typing import NamedTuple

import psycopg
import trio

from .site import in_thread

SCHEMA = """
CREATE SCHEMA whole; CREATE SCHEMA listed; CREATE SCHEMA hidden;
CREATE TYPE mood AS ENUM ('sad', 'ok');
CREATE PUBLICATION moving WITH (publish_via_partition_root = true);
DO $$ BEGIN IF current_setting('server_version_num')::int >= 150000 THEN
    EXECUTE 'ALTER PUBLICATION moving ADD TABLES IN SCHEMA whole';
END IF; END $$
"""
_MOST_TABLES, _MOST_COLUMNS, _IDS = 6, 7, 200

# Each type, with an expression for a random value of it.
_VALUES = {
    "integer": "(random() * 1e4)::int",
    "bigint": "(random() * 1e12)::bigint",
    "numeric(12,2)": "(random() * 1e4)::numeric(12,2)",
    "character varying(40)": "'0' || (random() * 1e4)::int",
    "text": "md5(random()::text)",
    "json": "json_build_array(random())",
    "mood": "(enum_range(NULL::mood))[1 + (random() < 0.5)::int]",
}
_TABLES = """
SELECT c.oid::regclass::text, n.nspname,
  ARRAY(SELECT ARRAY[attname, format_type(atttypid, atttypmod)::name] FROM pg_attribute
    WHERE attrelid = c.oid AND attnum > 1 AND NOT attisdropped ORDER BY attnum)::text[],
  (SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = 1),
  (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
  relkind = 'p', ARRAY(SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = c.oid),
  EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND nspname ~ '^(whole|listed)' ORDER BY c.oid
"""
_SCHEMAS = "SELECT nspname FROM pg_namespace WHERE nspname ~ '^(whole|listed)' ORDER BY 1"


class Table(NamedTuple):
    name: str
    schema: str
    columns: list
    """The name and type of each column but `id`."""
    id: str
    primary_key: str | None
    partitioned: bool
    partitions: list
    listed: bool


class Steps:
    """Each method returns the SQL of one step, or `None` if it does not suit the table."""

    def __init__(self, rng, conn, names):
        self.rng, self.conn, self.names = rng, conn, names

    def fresh(self, prefix):
        return f"{prefix}{next(self.names)}"

    def schema(self):
        return self.rng.choice(self.conn.execute(_SCHEMAS).fetchall())[0]

    def some(self, table):
        return f"{table.id} % 7 = {self.rng.randrange(7)}"

    def publish(self, name):
        return f"ALTER PUBLICATION moving ADD TABLE {name}"

    def insert(self, t):
        low = self.rng.randrange(_IDS - 20)
        values = "".join(f", {_VALUES[type]}" for _, type in t.columns)
        ids = f"generate_series({low}, {low + self.rng.randrange(20)}) g"
        return f"""INSERT INTO {t.name} SELECT g{values} FROM {ids}
            WHERE g NOT IN (SELECT {t.id} FROM {t.name})"""

    def update(self, t):
        if t.columns:
            name, type = self.rng.choice(t.columns)
            return f"UPDATE {t.name} SET {name} = {_VALUES[type]} WHERE {self.some(t)}"

    def change_key(self, t):
        new = self.rng.randrange(_IDS)
        return f"""UPDATE {t.name} SET {t.id} = {new} WHERE {t.id} = (SELECT min({t.id})
            FROM {t.name}) AND {new} NOT IN (SELECT {t.id} FROM {t.name})"""

    def delete(self, t):
        return f"DELETE FROM {t.name} WHERE {self.some(t)}"

    def truncate(self, t):
        return f"TRUNCATE {t.name}"

    def create(self, t=None):
        name = f"{self.schema()}.{self.fresh('t')}"
        sql = f"CREATE TABLE {name} (id int PRIMARY KEY, {self.fresh('c')} mood)"
        if self.rng.random() < 0.4:
            sql += f""" PARTITION BY RANGE (id);
                CREATE TABLE hidden.{self.fresh("p")} PARTITION OF {name} DEFAULT"""
        return f"{sql}; {self.publish(name)}" if self.rng.random() < 0.7 else sql

    def create_as(self, t):
        name = f"{self.schema()}.{self.fresh('t')}"
        return f"CREATE TABLE {name} AS TABLE {t.name}; ALTER TABLE {name} REPLICA IDENTITY FULL"

    def swap(self, t):
        copy = f"{t.schema}.{self.fresh('t')}"
        return f"""CREATE TABLE {copy} (LIKE {t.name}); ALTER TABLE {copy} ADD PRIMARY KEY ({t.id});
            INSERT INTO {copy} SELECT DISTINCT ON ({t.id}) * FROM {t.name}; DROP TABLE {t.name};
            ALTER TABLE {copy} RENAME TO {t.name.split(".")[1]}; {self.publish(t.name)}"""

    def drop(self, t):
        return f"DROP TABLE {t.name}"

    def rename(self, t):
        return f"ALTER TABLE {t.name} RENAME TO {self.fresh('t')}"

    def move(self, t):
        return f"ALTER TABLE {t.name} SET SCHEMA {self.schema()}"

    def rename_schema(self, t):
        return f"ALTER SCHEMA {t.schema} RENAME TO {self.fresh(t.schema.rstrip('0123456789'))}"

    def list_or_unlist(self, t):
        return f"ALTER PUBLICATION moving {'DROP' if t.listed else 'ADD'} TABLE {t.name}"

    def add_column(self, t):
        if len(t.columns) < _MOST_COLUMNS:
            type, value = self.rng.choice(list(_VALUES.items()))
            default = self.rng.choice(["", "", f"DEFAULT {value}"])
            if self.rng.random() < 0.25:  # A constant is filled in without a rewrite.
                type, default = "integer", "DEFAULT 7"
            return f"ALTER TABLE {t.name} ADD {self.fresh('c')} {type} {default}"

    def drop_column(self, t):
        if t.columns:
            return f"ALTER TABLE {t.name} DROP {self.rng.choice(t.columns)[0]}"

    def rename_column(self, t):
        name = self.rng.choice([t.id, *(name for name, _ in t.columns)])
        return f"ALTER TABLE {t.name} RENAME {name} TO {self.fresh('c')}"

    def retype(self, t):
        if t.columns:
            name, _ = self.rng.choice(t.columns)
            type, value = self.rng.choice(list(_VALUES.items()))
            change = self.rng.choice([f"{type} USING {value}", "text"])
            return f"ALTER TABLE {t.name} ALTER {name} DROP DEFAULT, ALTER {name} TYPE {change}"

    def change_identity(self, t):
        if t.partitioned:
            return None
        if t.primary_key is None:
            return f"ALTER TABLE {t.name} ADD PRIMARY KEY ({t.id})"
        change = self.rng.choice(["DEFAULT", "FULL", f"FULL, DROP CONSTRAINT {t.primary_key}"])
        return f"ALTER TABLE {t.name} REPLICA IDENTITY {change}"

    def rename_label(self, t):
        labels = self.conn.execute("SELECT unnest(enum_range(NULL::mood))::text").fetchall()
        return f"ALTER TYPE mood RENAME VALUE '{self.rng.choice(labels)[0]}' TO '{self.fresh('m')}'"

    def attach(self, t):
        if t.partitioned and len(t.partitions) < 4:
            name, low = f"hidden.{self.fresh('p')}", self.rng.randrange(0, _IDS, 10)
            return f"""CREATE TABLE {name} (LIKE {t.name});
                INSERT INTO {name} ({t.id}) VALUES ({low});
                DELETE FROM {t.name} WHERE {t.id} BETWEEN {low} AND {low + 9};
                ALTER TABLE {t.name} ATTACH PARTITION {name} FOR VALUES FROM ({low}) TO ({low + 10})
                """

    def detach(self, t):
        if len(t.partitions) > 1:
            name = max(t.partitions, key=lambda name: (len(name), name))  # Not the default one.
            detach = self.rng.choice(["", f"ALTER TABLE {t.name} DETACH PARTITION {name};"])
            return f"{detach} DROP TABLE {name}"


_WRITES = [*[Steps.insert, Steps.update] * 3, Steps.change_key, Steps.delete]
_MIGRATIONS = [
    *[Steps.create, Steps.create_as, Steps.swap, Steps.drop, Steps.truncate],
    *[Steps.rename, Steps.move, Steps.rename_schema, Steps.list_or_unlist, Steps.rename_label],
    *[Steps.add_column, Steps.drop_column, Steps.rename_column, Steps.retype] * 2,
    *[Steps.add_column, Steps.change_identity, *[Steps.attach, Steps.detach] * 2],
]


class Migrations:
    def __init__(self, site, seed, record):
        self.site, self.seed, self.record = site, seed, record
        self._names = itertools.count(1)
        self._turns = [trio.Lock(), trio.Lock()]

    async def run(self, stopping):
        async with trio.open_nursery() as nursery:
            for number, turn in enumerate(self._turns):
                nursery.start_soon(
                    self._work, random.Random(f"{self.seed} {number}"), turn, stopping
                )

    async def while_paused(self, fn, *args):
        async with self._turns[0], self._turns[1]:
            await fn(*args)

    async def _work(self, rng, turn, stopping):
        while not stopping.is_set():
            await trio.sleep(rng.uniform(0, 0.2))
            async with turn:
                with suppress(psycopg.OperationalError):  # A fault, a deadlock or a lock timeout.
                    self.record.migrations.update(await in_thread(self._transaction, rng))

    def _transaction(self, rng):
        """Return the names of the migrations that were committed."""
        done, share = [], rng.choice([0, 0, 0.3, 1])
        # The other task may have changed what a step relies on.
        refusals = psycopg.ProgrammingError, psycopg.IntegrityError, psycopg.DataError
        with psycopg.connect(self.site.conninfo, application_name="admin") as conn:
            conn.execute("SET lock_timeout = '500ms'")
            steps = Steps(rng, conn, self._names)
            for _ in range(rng.randint(1, 2 if share == 1 else 6)):
                try:
                    step = self._step(steps, _MIGRATIONS if rng.random() < share else _WRITES)
                except (*refusals, psycopg.InternalError):
                    conn.rollback()
                    return ["refused"]
                done += [step.__name__] if step in _MIGRATIONS else []
            conn.execute("SELECT pg_sleep(%s)", [rng.choice([0, 0, 0.15])])  # To be overtaken.
            if rng.random() < 0.1:
                conn.rollback()
                return []
        return done

    def _step(self, steps, choices):
        conn, rng = steps.conn, steps.rng
        tables = [Table(*row) for row in conn.execute(_TABLES)]
        step = Steps.create if len(tables) < 3 else rng.choice(choices)
        if len(tables) >= _MOST_TABLES and step in (Steps.create, Steps.create_as):
            step = Steps.drop
        if (sql := step(steps, rng.choice(tables or [None]))) is None:
            return None
        if rng.random() < 0.9:
            conn.execute(sql)
            return step
        with conn.transaction(force_rollback=(undone := rng.random() < 0.5)):  # A savepoint.
            conn.execute(sql)
        return None if undone else step
