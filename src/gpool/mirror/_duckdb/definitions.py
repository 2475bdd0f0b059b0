"""Creating and altering tables.

DuckDB cannot move a table to another schema, and cannot alter much of one that has an index. A
table is then *rebuilt*: its definition, rows, indexes and comments are copied to a new table that
takes its name. Readers with older snapshots go on seeing the old one, and views find the new one.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ...cdc import SchemaChange
from .._errors import MirrorError
from .._table import MARK, OWN_SCHEMA, Field, Table
from .._tables import warn
from . import values
from .incoming import misfit_error
from .session import Session, explaining, fold, literal, quote, spare_name
from .shapes import (
    PLACEHOLDER,
    Shape,
    column_name,
    comment_for_staging,
    read_column_comments,
    read_indexes,
    read_shape,
    refuse_namesakes,
    without_enum,
)
from .types import TypeChoices, enum_of, labels_of

_UP_TO_THE_COLUMNS = re.compile(r'(?:"[^"]*"|[^("])*+')
_RENAME_ONE = "Rename one at the source, or leave it out of the publication"


class Definitions:
    def __init__(self, session: Session, choices: TypeChoices) -> None:
        self.labels: dict[int, list[str]] = {}
        """What the source has lately said of each enum, by its OID."""
        self._session = session
        self._choices = choices

    def _type_for(self, table: Table, field: Field) -> str:
        return self._choices.choose(table, field, self.labels.get(field.type.oid, []))

    # Creating.

    def create(self, table: Table) -> None:
        _check_columns(table)
        self._make_room(table)
        self._choices.warn_of_slips(table)
        self._create(table, {each.name: self._type_for(table, each) for each in table.fields}, MARK)

    def create_staging(self, copy: Shape, staging: Table) -> None:
        types = {column_name(staging, n): without_enum(copy.type_of(n)) for n in staging.names}
        self._create(staging, types, comment_for_staging(copy.table))

    def _create(self, table: Table, types: dict[str, str], comment: str) -> None:
        """It gets no primary key. DuckDB would keep that in memory, and use it for no join."""
        columns = (f"{quote(n)} {t}" for n, t in (types or {PLACEHOLDER: "BOOLEAN"}).items())
        self._session.execute(f"CREATE TABLE {self._session.name(table)} ({', '.join(columns)})")
        self._comment(table, comment)

    def _comment(self, table: Table, comment: str) -> None:
        self._session.execute(f"COMMENT ON TABLE {self._session.name(table)} IS {literal(comment)}")

    def _make_room(self, table: Table, leaving: Table | None = None) -> None:
        session = self._session
        sql = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = $1"
        schemas = [name for (name,) in session.fetch(sql, session.catalog)]
        alike = [name for name in schemas if fold(name) == fold(table.schema)]
        refuse_namesakes("schemas", [*alike, table.schema], "Give one another name with schema_map")
        if not alike:
            session.execute(f"CREATE SCHEMA {quote(session.catalog)}.{quote(table.schema)}")
        sql = "SELECT table_name FROM duckdb_tables WHERE database_name = $1 AND schema_name = $2"
        tables = {name for (name,) in session.fetch(sql, session.catalog, table.schema)}
        if leaving is not None and leaving.schema == table.schema:
            tables.discard(leaving.name)
        refuse_namesakes(f"tables in {table.schema!r}", [*tables, table.name], _RENAME_ONE)

    # Migrations.

    def alter(self, before: Shape, new: Table, change: SchemaChange) -> bool:
        """Return whether the rows are still just as a load would bring them."""
        old = before.table
        _check_columns(new)
        if is_renamed := (old.schema, old.name) != (new.schema, new.name):
            self._make_room(new, leaving=old)
        origins = self._origins(before, new, change)
        actions = _drops_and_renames(before, origins)
        retyped: dict[str, str] = {}
        for field in new.fields:
            name = column_name(new, field.name)
            if field.name in change.retyped_columns and name in origins:
                retyped[name] = self._new_type(before, new, field)
        retyped = {n: t for n, t in retyped.items() if t != before.types[origins[n]]}
        is_blocked = (actions or is_renamed) and read_indexes(self._session, old)
        is_whole = True
        if retyped or is_blocked or old.schema != new.schema:
            fits = self._find_misfit(before, new, origins, retyped) is None
            is_whole = fits and all(_is_kept(before.types[origins[n]], retyped[n]) for n in retyped)
            if before.extra:
                _warn_of_own_columns(before, new, retyped, fits)
            self._rebuild(before, new, origins, retyped, keep_rows=fits or bool(before.extra))
        else:
            self._act(old, *actions, *[f"RENAME TO {quote(new.name)}"] * is_renamed)
        for field in new.fields:
            if field.name in change.added_columns:
                self._add(before, new, field, change.fill.get(field.name))
        if new.fields and PLACEHOLDER in self._session.types_of(new):
            self._act(new, f"DROP {PLACEHOLDER}")
        if is_renamed:
            self._rename_for_staging(old, new)
        return is_whole

    def _origins(self, before: Shape, new: Table, change: SchemaChange) -> dict[str, str]:
        """Return each column that stays, by its new name, with its old one."""
        old = before.table
        gone = {column_name(old, name) for name in change.dropped_columns}
        renamed = {
            column_name(old, a): column_name(new, b) for a, b in change.renamed_columns.items()
        }
        pairs = [(renamed.get(name, name), name) for name in before.types if name not in gone]
        if len({fold(name) for name, _ in pairs}) < len(pairs):
            raise MirrorError(
                f"the source has renamed a column of {old} to a name that the target's table has "
                f"already: {dict(change.renamed_columns)}. Rename or drop that column, and run the "
                "mirror again"
            )
        return dict(pairs)

    def _new_type(self, before: Shape, new: Table, field: Field) -> str:
        if not new.is_staging:
            return self._type_for(new, field)
        return without_enum(self._session.types_of(before.copy)[field.name])

    def _act(self, table: Table, *actions: str) -> None:
        for action in actions:
            self._session.execute(f"ALTER TABLE {self._session.name(table)} {action}")

    def _add(self, before: Shape, table: Table, field: Field, fill: str | None) -> None:
        session, name = self._session, column_name(table, field.name)
        alike = [each for each in session.types_of(table) if fold(each) == fold(name)]
        if alike and session.fetch(
            f"FROM {session.name(table)} WHERE {quote(name)} IS NOT NULL LIMIT 1"
        ):
            raise MirrorError(
                f"the source has added the column {field.name!r} to {table}, and the target's "
                "table has one of that name, with values. Rename or drop that column, and run "
                "the mirror again"
            )
        if alike:
            self._act(table, f"DROP {quote(name)}")
        if field.type.is_enum and fill is not None:
            found = values.array_items(fill) if field.type.is_array else [fill]
            self.labels.setdefault(field.type.oid, []).extend(found)
        type_ = self._new_type(before, table, field)
        if fill is None:
            return self._act(table, f"ADD {quote(name)} {type_}")
        attempt = values.attempt("fill", field.type, type_)
        [(value,)] = session.fetch(f"SELECT ({attempt})::VARCHAR FROM (SELECT $1 AS fill)", fill)
        if value is None:
            raise misfit_error(before.copy, field, type_, fill, "every row")
        # With a cast to JSON here, DuckDB could not replay its log after a crash.
        default = f"DEFAULT {literal(value)}"
        self._act(
            table, f"ADD {quote(name)} {type_} {default}", f"ALTER {quote(name)} DROP DEFAULT"
        )

    def _rename_for_staging(self, old: Table, new: Table) -> None:
        sql = "SELECT table_name FROM duckdb_tables WHERE (database_name, schema_name, comment) = "
        place = self._session.catalog, OWN_SCHEMA, comment_for_staging(old)
        for (name,) in self._session.fetch(sql + "($1, $2, $3)", *place):
            self._comment(Table(OWN_SCHEMA, name, ()), comment_for_staging(new))

    # Types that change while the source's table does not.

    def refit(self, table: Table) -> bool:
        """Give each column the type that `types=` asks for now. Say whether any has changed."""
        asked = {each.name: self._choices.asked_for(table, each) for each in table.fields}
        if not any(asked.values()) or (shape := read_shape(self._session, table)) is None:
            return False
        retyped = {n: t for n, t in asked.items() if t and shape.types.get(n, t) != t}
        origins = {name: name for name in shape.types}
        if error := self._find_misfit(shape, table, origins, retyped):
            raise error
        if retyped:
            self._rebuild(shape, table, origins, retyped, keep_rows=True)
        return bool(retyped)

    def add_labels(self, shape: Shape, needed: Mapping[Field, Collection[str]]) -> None:
        """DuckDB's enums are fixed, so the column gets a new one, in the source's present order.

        The source may have renamed a label that is still in use here. Such a one goes last.
        """
        retyped = {}
        for field, labels in needed.items():
            type_ = shape.type_of(field.name)
            merged = [*self.labels.get(field.type.oid, []), *labels_of(type_), *sorted(labels)]
            retyped[field.name] = enum_of(merged, is_list=type_.endswith("[]"))
        self._rebuild(shape, shape.table, {n: n for n in shape.types}, retyped, keep_rows=True)

    def tidy_labels(self, table: Table, used: Mapping[Field, Collection[str]]) -> None:
        """After a load, follow labels that the source has renamed, which can change their order."""
        if not used or (shape := read_shape(self._session, table)) is None:
            return
        retyped = {}
        for field, labels in used.items():
            present = labels_of(type_ := shape.type_of(field.name))
            wanted = [*dict.fromkeys([*self.labels[field.type.oid], *sorted(labels)])]
            is_followed = self.labels[field.type.oid] and not self._choices.asked_for(table, field)
            if is_followed and present != [label for label in wanted if label in present]:
                retyped[field.name] = enum_of(wanted, is_list=type_.endswith("[]"))
        if retyped:
            self._rebuild(shape, table, {n: n for n in shape.types}, retyped, keep_rows=True)

    # Rebuilding.

    def _find_misfit(
        self, before: Shape, new: Table, origins: dict[str, str], retyped: dict[str, str]
    ) -> MirrorError | None:
        for field in new.fields:
            if type_ := retyped.get(name := column_name(new, field.name)):
                text = values.printed(quote(origins[name]), before.types[origins[name]])
                attempt = values.attempt("text", field.type, type_)
                for (value,) in self._session.fetch(
                    f"SELECT text FROM (SELECT {text} AS text FROM {before.name}) "
                    f"WHERE text IS NOT NULL AND {attempt} IS NULL LIMIT 1"
                ):
                    return misfit_error(before.copy, field, type_, value, "a row that is there")
        return None

    def _rebuild(
        self,
        before: Shape,
        new: Table,
        origins: dict[str, str],
        retyped: dict[str, str],
        *,
        keep_rows: bool,
    ) -> None:
        session, spare = self._session, replace(new, name=spare_name())
        indexes = read_indexes(session, before.table)
        comments = read_column_comments(session, before.table)
        session.execute(f"CREATE TABLE {session.name(spare)}{_from_columns(before.definition)}")
        retypes = (f"ALTER {quote(n)} TYPE {type_} USING NULL" for n, type_ in retyped.items())
        self._act(spare, *_drops_and_renames(before, origins), *retypes)
        if keep_rows:
            self._copy_rows(before, spare, origins, retyped)
        session.execute(f"DROP TABLE {before.name}")
        self._act(spare, f"RENAME TO {quote(new.name)}")
        if before.comment is not None:
            self._comment(new, before.comment)
        for name, origin in origins.items():
            if origin in comments:
                column = f"{session.name(new)}.{quote(name)}"
                session.execute(f"COMMENT ON COLUMN {column} IS {literal(comments[origin])}")
        moved = {fold(n) for n in before.types if origins.get(n) != n}
        for name, is_unique, sql in indexes:
            columns = _from_columns(sql)
            if moved.intersection(_names_in(columns)):
                raise MirrorError(
                    f"the source has dropped or renamed a column of {new} that the index {name!r} "
                    "uses. Drop that index in the target, and run the mirror again"
                )
            with explaining(f"keep the index {name!r} of {new}"):
                kind = "UNIQUE INDEX" if is_unique else "INDEX"
                session.execute(f"CREATE {kind} {quote(name)} ON {session.name(new)}{columns}")

    def _copy_rows(
        self, before: Shape, spare: Table, origins: dict[str, str], retyped: dict[str, str]
    ) -> None:
        """A value that does not fit its new type becomes NULL. Callers look for one beforehand."""
        sources = {column_name(spare, field.name): field.type for field in spare.fields}
        stored = {name: old for name, old in origins.items() if old not in before.generated}
        read, written = ["NULL AS nothing"], {} if stored else {PLACEHOLDER: "nothing"}
        for number, (name, old) in enumerate(stored.items()):
            value, written[name] = quote(old), f"v{number}"
            if name in retyped:
                value = values.printed(value, before.types[old])
                written[name] = values.attempt(f"v{number}", sources[name], retyped[name])
            read.append(f"{value} AS v{number}")
        self._session.execute(
            f"INSERT INTO {self._session.name(spare)} ({', '.join(map(quote, written))}) "
            f"SELECT {', '.join(written.values())} "
            f"FROM (SELECT {', '.join(read)} FROM {before.name})"
        )


def _check_columns(table: Table) -> None:
    refuse_namesakes(f"columns of {table}", list(table.names), _RENAME_ONE)


def _warn_of_own_columns(before: Shape, new: Table, retyped: Collection[str], fits: bool) -> None:
    """Stale rows are kept until the load, which gives the user's values back by their keys."""
    own = ", ".join(map(repr, before.extra))
    if not fits:
        warn(
            f"some old values of {', '.join(map(repr, retyped))} in {new} do not fit the new type, "
            f"and are NULL until the table is loaded. Its rows stay, for the sake of {own}"
        )
    if any(name in retyped for name in new.identity or new.primary_key):
        warn(f"the key of {new} has a new type, so a row whose key has changed loses its {own}")


def _drops_and_renames(before: Shape, origins: dict[str, str]) -> list[str]:
    actions = [] if origins else [f"ADD {PLACEHOLDER} BOOLEAN"]
    actions += [f"DROP {quote(name)}" for name in before.types if name not in origins.values()]
    # Names can swap, so each goes by a spare one.
    renames = [(old, spare_name(), new) for new, old in origins.items() if new != old]
    actions += [f"RENAME {quote(old)} TO {spare}" for old, spare, _ in renames]
    return actions + [f"RENAME {spare} TO {quote(new)}" for _, spare, new in renames]


def _is_kept(old_type: str, new_type: str) -> bool:
    """Whether converted values are surely what the source would now send."""
    return values.is_exact_number(old_type) and values.is_exact_number(new_type)


def _from_columns(definition: str) -> str:
    """Return what follows the names in a CREATE TABLE or CREATE INDEX that DuckDB has printed."""
    return _UP_TO_THE_COLUMNS.sub("", definition, count=1)


def _names_in(sql: str) -> list[str]:
    words = re.findall(r"""'(?:[^']|'')*'|"((?:[^"]|"")*)"|(\w++)(?!\()""", sql)
    return [fold(bare or quoted.replace('""', '"')) for quoted, bare in words]
