"""What pytest collects. The file is not named `test_*`, so `make test` leaves it alone."""

from sqlalchemy.testing.suite import *  # noqa: F403
from sqlalchemy.testing.suite import ServerSideCursorsTest as _ServerSideCursorsTest


class ServerSideCursorsTest(_ServerSideCursorsTest):
    def _is_server_side(self, cursor):
        """The suite's own method answers only for a fixed list of drivers."""
        if self.engine.dialect.driver == "gpool":
            return cursor.server_side
        return super()._is_server_side(cursor)
