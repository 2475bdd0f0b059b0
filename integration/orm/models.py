"""The tables that the tests of `gpool.sqlalchemy` share."""

from sqlalchemy import ForeignKey
from sqlalchemy.ext.asyncio import AsyncAttrs
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

SCHEMA = """
CREATE TABLE items (id serial PRIMARY KEY, name text);
CREATE TABLE parts (id serial PRIMARY KEY, item_id int NOT NULL REFERENCES items)
"""


class Base(AsyncAttrs, DeclarativeBase):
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


def stored(admin):
    """The ids in `items`, as another client sees them."""
    return [id for (id,) in admin.execute("SELECT id FROM items ORDER BY id")]
