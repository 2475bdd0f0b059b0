"""Keeps an exact, live copy of a database's tables in PostgreSQL or DuckDB.

DuckDB comes with the extra "duckdb".
"""

from ._errors import DriftError, MirrorError, MirrorWarning
from ._handle import Mirror
from ._open import open_duckdb, open_postgres
from ._run import run, start_over
from ._statistics import MirrorStatistics, TableStatistics
from ._target import Difference

__all__ = [
    "Difference",
    "DriftError",
    "Mirror",
    "MirrorError",
    "MirrorStatistics",
    "MirrorWarning",
    "TableStatistics",
    "open_duckdb",
    "open_postgres",
    "run",
    "start_over",
]
