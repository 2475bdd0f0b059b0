"""fastapi-users with its SQLAlchemy adapter, which asks for SQLAlchemy 2.0."""

import uuid

import httpx
from fastapi import Depends, FastAPI
from fastapi_users import BaseUserManager, FastAPIUsers, UUIDIDMixin, schemas
from fastapi_users.authentication import AuthenticationBackend, BearerTransport
from fastapi_users.authentication.strategy.db import DatabaseStrategy
from fastapi_users_db_sqlalchemy import SQLAlchemyBaseUserTableUUID, SQLAlchemyUserDatabase
from fastapi_users_db_sqlalchemy.access_token import (
    SQLAlchemyAccessTokenDatabase,
    SQLAlchemyBaseAccessTokenTableUUID,
)
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import DeclarativeBase


class Base(DeclarativeBase):
    pass


class User(SQLAlchemyBaseUserTableUUID, Base):
    pass


class Token(SQLAlchemyBaseAccessTokenTableUUID, Base):
    pass


class Manager(UUIDIDMixin, BaseUserManager[User, uuid.UUID]):
    pass


def make_app(sessions):
    async def get_session():
        async with sessions() as session:
            yield session

    in_session = Depends(get_session)

    async def manager(session=in_session):
        return Manager(SQLAlchemyUserDatabase(session, User))

    async def strategy(session=in_session):
        return DatabaseStrategy(SQLAlchemyAccessTokenDatabase(session, Token), lifetime_seconds=600)

    backend = AuthenticationBackend("db", BearerTransport("login"), strategy)
    users, app = FastAPIUsers(manager, [backend]), FastAPI()
    shown = schemas.BaseUser[uuid.UUID]
    app.include_router(users.get_auth_router(backend))
    app.include_router(users.get_register_router(shown, schemas.BaseUserCreate))
    app.include_router(users.get_users_router(shown, schemas.BaseUserUpdate), prefix="/users")
    return app


async def test_a_user_registers_logs_in_and_logs_out(engine):
    async with engine.begin() as conn:
        await conn.run_sync(Base.metadata.create_all)
    transport = httpx.ASGITransport(make_app(async_sessionmaker(engine, expire_on_commit=False)))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        account = {"email": "ada@example.com", "password": "analytical engine"}
        assert (await client.post("/register", json=account)).status_code == 201
        assert (await client.post("/register", json=account)).status_code == 400
        login = await client.post("/login", data={"username": account["email"], **account})
        client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        changed = await client.patch("/users/me", json={"email": "lovelace@example.com"})
        assert changed.json() == (await client.get("/users/me")).json()
        assert changed.json()["email"] == "lovelace@example.com"
        assert (await client.post("/logout")).status_code == 204
        assert (await client.get("/users/me")).status_code == 401
