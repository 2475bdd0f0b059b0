"""Alembic's environment on gpool. Run `alembic init migrations`, and replace its env.py with this.

DATABASE_URL=postgresql://localhost/scratch alembic upgrade head
"""

import os
from logging.config import fileConfig

import trio
from alembic import context
from models import Base  # Your own declarative base, which autogenerate compares with the database.
from sqlalchemy import Connection

import gpool
from gpool.sqlalchemy import create_async_engine


def migrate(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=Base.metadata)
    with context.begin_transaction():
        context.run_migrations()


async def migrate_online() -> None:
    # Migrations change types under statements, and run few twice, so nothing is prepared.
    async with gpool.open_pool(
        os.environ["DATABASE_URL"], max_conns=1, statement_cache_capacity=0
    ) as pool:
        async with create_async_engine(pool).connect() as connection:
            await connection.run_sync(migrate)


def write_sql() -> None:
    """For `alembic upgrade --sql`, which needs no database."""
    context.configure(
        dialect_name="postgresql",
        dialect_opts={"paramstyle": "named"},  # Otherwise each % would be written twice.
        target_metadata=Base.metadata,
        literal_binds=True,
    )
    with context.begin_transaction():
        context.run_migrations()


if context.config.config_file_name is not None:
    fileConfig(context.config.config_file_name)

if context.is_offline_mode():
    write_sql()
else:
    trio.run(migrate_online)
