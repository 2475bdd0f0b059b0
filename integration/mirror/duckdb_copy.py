"""A copy in DuckDB, read with DuckDB's own driver and printed as PostgreSQL would print it."""

import re
from contextlib import contextmanager

import duckdb

import gpool

TABLES = "SELECT schema_name, table_name FROM duckdb_tables WHERE database_name = 'copy'"


class DuckdbCopy:
    kind = "duckdb"

    def __init__(self, location):
        self.location = location
        self.types = None

    def open(self):
        return gpool.mirror.open_duckdb(self.location, types=self.types)

    def connect(self):
        conn = duckdb.connect(self.location)
        conn.execute("SET TimeZone = UTC")
        return conn

    def sql(self, sql):
        with self.connect() as conn:
            return conn.execute(sql).fetchall()

    @contextmanager
    def snapshot(self):
        with self.connect() as conn:
            conn.execute("BEGIN; FROM gpool_mirror.records")
            yield lambda sql: conn.execute(sql).fetchall()

    def contents(self):
        with self.connect() as conn:
            conn.begin()
            tables = conn.execute(f"{TABLES} AND schema_name <> 'gpool_mirror'").fetchall()
            return {table: read_table(conn, table) for table in tables}

    def staging_tables(self):
        found = self.sql(f"{TABLES} AND schema_name = 'gpool_mirror'")
        return [name for _, name in found if name != "records"]

    def types_of(self, table):
        return {name: kind for name, kind, *_ in self.sql(f"DESCRIBE {table}")}


@contextmanager
def duckdb_copy(_cluster, folder):
    yield DuckdbCopy(str(folder / "copy.duckdb"))


def quote(name):
    return '"' + name.replace('"', '""') + '"'


def read_table(conn, table):
    name = ".".join(map(quote, ["copy", *table]))
    types = {column: kind for column, kind, *_ in conn.execute(f"DESCRIBE {name}").fetchall()}
    types.pop("gpool_no_columns", None)
    names = sorted(types)
    read = [f"{quote(n)}::VARCHAR{'[]' * types[n].endswith('[]')}" for n in names]
    rows = [
        [(n, as_postgres(value, types[n])) for n, value in zip(names, row, strict=False)]
        for row in conn.execute(f"SELECT {', '.join([*read, '0'])} FROM {name}").fetchall()
    ]
    return names, sorted(rows, key=repr)


def as_postgres(text, kind):
    if text is None:
        return None
    if kind.endswith("[]"):
        return "{" + ",".join(as_item(as_postgres(each, kind[:-2])) for each in text) + "}"
    if kind == "BOOLEAN":
        return text[0]
    if kind == "BLOB":
        raw = re.sub(r"\\x(..)", lambda found: chr(int(found[1], 16)), text)
        return "\\x" + raw.encode("latin-1").hex()
    if kind in ("FLOAT", "DOUBLE"):
        return text.removesuffix(".0").replace("inf", "Infinity").replace("nan", "NaN")
    if kind.startswith(("DATE", "TIMESTAMP")) and "(BC)" in text:
        return text.replace(" (BC)", "") + " BC"
    if kind == "INTERVAL":
        text = re.sub(r"(?<!\d)-1 (year|mon|day)\b", r"\g<0>s", text.replace("month", "mon"))
        return re.sub(r"(-\d+ [a-z]+ )(?=\d)", r"\1+", text)
    return text


def as_item(text):
    if text is None:
        return "NULL"
    if re.search(r'(?i)^$|^null$|[ \t\n\r\v\f{},"\\]', text):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return text
