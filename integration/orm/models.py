"""The tables that the tests of `gpool.sqlalchemy` share."""

from sqlalchemy import ForeignKey
from sqlalchemy.ext import asyncio
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

HAS_ASYNC_ATTRS = hasattr(asyncio, "AsyncAttrs")  # It came with SQLAlchemy 2.0.13.
SCHEMA = """
CREATE TABLE items (id serial PRIMARY KEY, name text);
CREATE TABLE parts (id serial PRIMARY KEY, item_id int NOT NULL REFERENCES items)
"""


class Base(DeclarativeBase, *([asyncio.AsyncAttrs] if HAS_ASYNC_ATTRS else [])):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str | None]
    parts: Mapped[list["Part"]] = relationship()


class Part(Base):
    __tablename__ = "parts"
    id: Mapped[int] = mapped_column(primary_key=True)
    item_id: Mapped[int] = mapped_column(ForeignKey("items.id"))


async def lazy_parts(item):
    if HAS_ASYNC_ATTRS:
        return await item.awaitable_attrs.parts
    return await asyncio.async_object_session(item).run_sync(lambda _: item.parts)


def stored(admin):
    """The ids in `items`, as another client sees them."""
    return [id for (id,) in admin.execute("SELECT id FROM items ORDER BY id")]
