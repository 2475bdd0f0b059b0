"""The example env.py, under Alembic's own command in a new project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ENV = Path(__file__).parents[2] / "docs" / "examples" / "migrations" / "env.py"

MODELS = """
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import DeclarativeBase

class Base(DeclarativeBase):
    pass

class Order(Base):
    __tablename__ = "orders"
    id = sa.Column(sa.Integer, primary_key=True)
    state = sa.Column(sa.Enum("new", "paid", name="state"), index=True)
    details = sa.Column(JSONB)
    discount = sa.Column(sa.Text, server_default="5%")
"""
BY_HAND = """
from alembic import op

revision, down_revision = "third", "second"

def upgrade():
    with op.get_context().autocommit_block():
        op.execute("CREATE INDEX CONCURRENTLY by_total ON orders (total)")
    op.execute("INSERT INTO orders (id) VALUES (1)")
    op.execute("SELECT 1 / 0")
"""
COLUMNS = "SELECT column_name FROM information_schema.columns WHERE table_name = 'orders'"


@pytest.fixture
def alembic(dsn, tmp_path):
    def run(*args, succeeds=True):
        command = [sys.executable, "-B", "-W", "error", "-m", "alembic", *args]
        env = {**os.environ, "DATABASE_URL": dsn}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout + done.stderr

    run("init", "migrations")
    shutil.copy(ENV, tmp_path / "migrations")
    return run


@pytest.mark.slow
def test_autogenerate_upgrade_and_a_failed_migration(alembic, tmp_path, admin):
    (tmp_path / "models.py").write_text(MODELS)
    assert "added table 'orders'" in alembic("revision", "--autogenerate", "--rev-id", "first")
    assert "DEFAULT '5%'," in alembic("upgrade", "head", "--sql")
    alembic("upgrade", "head")
    assert {name for (name,) in admin.execute(COLUMNS)} == {"id", "state", "details", "discount"}

    (tmp_path / "models.py").write_text(MODELS + "    total = sa.Column(sa.Numeric(10, 2))")
    found = alembic("revision", "--autogenerate", "--rev-id", "second")
    assert found.count("Detected") - found.count("Detected sequence") == 1
    assert "added column 'orders.total'" in found

    (tmp_path / "migrations" / "versions" / "third.py").write_text(BY_HAND)
    assert "division by zero" in alembic("upgrade", "head", succeeds=False)
    assert admin.execute("TABLE alembic_version").fetchall() == [("second",)]
    assert admin.execute("SELECT to_regclass('by_total')").fetchone() == ("by_total",)
    assert admin.execute("SELECT total FROM orders").fetchall() == []
