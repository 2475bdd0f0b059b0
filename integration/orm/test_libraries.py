"""Libraries that are built on SQLAlchemy, used as their own manuals show, on trio."""

import httpx
import pytest
import sqladmin
import sqlmodel
from fastapi import FastAPI
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlmodel.ext.asyncio.session import AsyncSession

from .models import Item, Part, stored


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    name: str


async def test_sqlmodel(engine):
    async with engine.begin() as conn:
        await conn.run_sync(sqlmodel.SQLModel.metadata.create_all)
    async with AsyncSession(engine) as session:
        session.add(hero := Hero(name="Ada"))
        await session.commit()
        await session.refresh(hero)
        assert hero.id == 1
    async with async_sessionmaker(engine, class_=AsyncSession).begin() as session:
        found = await session.exec(sqlmodel.select(Hero).where(Hero.name == "Ada"))
        assert found.one().model_dump() == {"id": 1, "name": "Ada"}


@pytest.mark.parametrize("given", ["engine", "session_maker"])
async def test_sqladmin(engine, sessions, admin, given):
    class ItemView(sqladmin.ModelView, model=Item):
        column_list = (Item.id, Item.name)
        column_searchable_list = (Item.name,)
        column_import_list = (Item.name,)
        can_import = True

    class PartView(sqladmin.ModelView, model=Part):
        pass

    app = FastAPI()
    site = sqladmin.Admin(app, **{given: engine if given == "engine" else sessions})
    site.add_view(ItemView)
    site.add_view(PartView)
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://app"
    ) as client:
        for name in ("tea", "milk"):
            assert (await client.post("/admin/item/create", data={"name": name})).is_redirect
        assert (await client.post("/admin/item/edit/1", data={"name": "coffee"})).is_redirect
        listed = (await client.get("/admin/item/list", params={"search": "cof"})).text
        assert "coffee" in listed and "milk" not in listed
        assert "milk" in (await client.get("/admin/item/details/2")).text
        (await client.delete("/admin/item/delete", params={"pks": "2"})).raise_for_status()
        assert (await client.get("/admin/item/export/csv")).text.split() == ["id,name", "1,coffee"]
        upload = {"csvfile": ("items.csv", b"name\nsugar\n", "text/csv")}
        (await client.post("/admin/item/import", files=upload)).raise_for_status()
    assert stored(admin) == [1, 3]
