"""A strict sink for streams with `schema_changes`, and the source's own account to compare."""

from dataclasses import dataclass, field

from psycopg import sql

from gpool.cdc import Op

PUBLISHED = """
SELECT schemaname, tablename, c.relkind = 'p', to_jsonb(t) ->> 'rowfilter',
  ARRAY(SELECT ARRAY[attname::text, atttypid::text, atttypmod::text,
      (attnum IN (SELECT unnest(conkey) FROM pg_constraint
        WHERE conrelid = c.oid AND contype = 'p'))::text]
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
      AND attgenerated = '' AND coalesce(to_jsonb(t) -> 'attnames' ? attname::text, true)
    ORDER BY attname)
FROM {} t
JOIN pg_class c ON c.oid = format('%%I.%%I', schemaname, tablename)::regclass
WHERE coalesce(to_jsonb(t) ->> 'pubname', '') = %s
  AND schemaname NOT IN ('gpool_tracking', 'pg_catalog', 'information_schema')
"""


@dataclass
class Table:
    columns: tuple
    rows: list = field(default_factory=list)

    def alter(self, change, columns):
        names = [column.name for column in self.columns]
        kept = {
            name: change.renamed_columns.get(name, name)
            for name in names
            if name not in change.dropped_columns
        }
        assert {*change.dropped_columns, *change.renamed_columns} <= set(names)
        assert sorted([*kept.values(), *change.added_columns]) == sorted(c.name for c in columns)
        added = dict.fromkeys(change.added_columns) | dict(change.fill)
        self.rows = [{new: row[old] for old, new in kept.items()} | added for row in self.rows]
        self.columns = columns

    def change_while_loading(self, event):
        old = {}
        if event.op in (Op.UPDATE, Op.DELETE) and not (old := self._pop(event.key, event.load_key)):
            return
        if event.after is not None:
            self._pop(event.after, event.load_key)
            self.rows.append(old | event.after)

    def _pop(self, values, names):
        key = {name: values[name] for name in names}
        return self.remove(key) if any(key.items() <= row.items() for row in self.rows) else None

    def remove(self, key):
        [index, *_] = [i for i, row in enumerate(self.rows) if key.items() <= row.items()]
        return self.rows.pop(index)


class Sink:
    """Any event that does not fit what came before it fails an assertion."""

    def __init__(self):
        self.tables = {}
        self.checkpoint = None

    def apply(self, event):
        name, change = (event.schema, event.table), event.change
        if event.op is Op.SCHEMA:
            in_first_load = event.position.lsn == 0
            if change.previous is None:
                assert in_first_load or name not in self.tables
                self.tables[name] = Table(event.columns)
            elif change.dropped:
                assert self.tables.pop(change.previous, None) or in_first_load
            else:
                table = self.tables.pop(change.previous)
                table.alter(change, event.columns)
                assert self.tables.setdefault(name, table) is table
        elif event.table:
            table = self.tables[name]
            assert event.columns == table.columns, event
            if event.op in (Op.SNAPSHOT, Op.TRUNCATE):
                table.rows = []
            elif event.load_key:
                table.change_while_loading(event)
            elif event.op is not Op.LOADED:
                old = table.remove(event.key) if event.op in (Op.UPDATE, Op.DELETE) else {}
                if event.after is not None:
                    table.rows.append(old | event.after)
        self.checkpoint = event.checkpoint

    def contents(self):
        return {
            name: (
                sorted(
                    [c.name, str(c.type_oid), str(c.type_modifier), str(c.in_primary_key).lower()]
                    for c in table.columns
                ),
                sorted((sorted(row.items()) for row in table.rows), key=repr),
            )
            for name, table in self.tables.items()
        }


def contents_of(conn, publication="pub"):
    """Return what `Sink.contents` should, as read by psycopg. `None` stands for every table."""
    conn.execute("SET TimeZone = UTC")
    found = {}
    listing = PUBLISHED.format("pg_publication_tables" if publication else "pg_tables")
    for schema, table, partitioned, row_filter, columns in conn.execute(
        listing, [publication or ""]
    ):
        names = [name for name, *_ in columns]
        query = sql.SQL("SELECT {} FROM {} {} WHERE {}").format(
            sql.SQL(", ").join(map(sql.Identifier, names)),
            sql.SQL("" if partitioned else "ONLY"),
            sql.Identifier(schema, table),
            sql.SQL(row_filter or "true"),
        )
        result = conn.execute(query).pgresult
        rows = [
            [(name, _text(result.get_value(row, i))) for i, name in enumerate(names)]
            for row in range(result.ntuples)
        ]
        found[schema, table] = columns, sorted(rows, key=repr)
    return found


def _text(value):
    return None if value is None else value.decode()
