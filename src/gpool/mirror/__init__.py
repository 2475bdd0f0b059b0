"""Keeps an exact, live copy of a database's tables in PostgreSQL or DuckDB."""
