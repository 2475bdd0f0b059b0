import pytest


@pytest.fixture
def items(admin):
    admin.execute("CREATE TABLE items (id int PRIMARY KEY, name text)")


@pytest.fixture
def slow_commits(admin, items):
    """Makes the commit of any insert into `items` wait while `admin` holds advisory lock 1."""
    admin.execute("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON items
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hold();
        SELECT pg_advisory_lock(1)
    """)
