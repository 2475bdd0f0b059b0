"""SQLAlchemy's own tests for dialects, run on gpool and on psycopg. `make dialect` runs them."""
