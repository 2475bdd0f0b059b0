"""Keeps statements that were prepared before a migration from being used after it."""


class SchemaVersion:
    """Counts an engine's changes to the schema.

    The server refuses a prepared statement whose result has changed type. gpool then tries again,
    but it cannot inside a transaction, which is where SQLAlchemy runs everything. gpool finds a
    prepared statement by its text, so a comment with the count makes every connection prepare anew.
    """

    def __init__(self) -> None:
        self._count = 0
        self.comment = ""

    def advance(self) -> None:
        self._count += 1
        self.comment = f"\n/* schema {self._count} */"
