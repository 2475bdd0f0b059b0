"""The rows and statements that every side uses."""

from datetime import UTC, datetime, timedelta
from typing import Any

ITEMS = 10_000
COLUMNS = ["id", "name", "email", "score", "active", "created"]
_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)

POINT = "SELECT * FROM items WHERE id = $1"
NAMED_POINT = "SELECT * FROM items WHERE id = $id"
RANGE = "SELECT * FROM items WHERE id >= $1 ORDER BY id LIMIT 1000"
READ = "SELECT * FROM updated WHERE id = $1"
UPDATE = "UPDATE updated SET score = $1 WHERE id = $2"
INSERT = "INSERT INTO sink VALUES ($1, $2, $3, $4, $5, $6)"
INSERT_ONE = "INSERT INTO logged (id) VALUES ($1) RETURNING id"
INSERT_TEXT = "INSERT INTO logged (id, created) VALUES ($1, $2) RETURNING id"


def row(id: int) -> tuple[Any, ...]:
    created = _EPOCH + timedelta(seconds=id, microseconds=id % 1000)
    return id, f"user {id}", f"user{id}@example.com", id / 7, id % 2 == 0, created


def select(first: object, last: object) -> str:
    """Return SQL for the same rows as `row` makes."""
    return f"""
        SELECT id, 'user ' || id, 'user' || id || '@example.com', id::float8 / 7, id % 2 = 0,
            timestamptz '{_EPOCH}' + id * interval '1 s' + id % 1000 * interval '1 us'
        FROM generate_series({first}, {last}) id"""


SCHEMA = f"""
CREATE UNLOGGED TABLE sink (
    id int, name text, email text, score float8, active bool, created timestamptz);
CREATE TABLE items (LIKE sink, PRIMARY KEY (id));
CREATE TABLE updated (LIKE items INCLUDING ALL);
CREATE TABLE logged (LIKE sink);
CREATE TABLE changes (LIKE sink);
CREATE PUBLICATION changes FOR TABLE changes WITH (publish = 'insert');
INSERT INTO items {select(1, ITEMS)};
ANALYZE items
"""

# Run before each side, so that none inherits another's dead rows.
RESET = "TRUNCATE sink, logged, updated; INSERT INTO updated TABLE items; ANALYZE updated"
