"""A FastAPI service with the pool in its lifespan and a transaction for each request.

DATABASE_URL=postgresql://localhost/scratch hypercorn --worker-class trio web_service:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import psycopg
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import gpool
from gpool.postgres import Pool, Transaction

SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('notes'));  -- Workers start at the same time.
CREATE TABLE IF NOT EXISTS notes (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    title text NOT NULL UNIQUE,
    body text NOT NULL
)
"""


class Draft(BaseModel):
    title: str = Field(max_length=200)
    body: str


class Note(Draft):
    id: int


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with gpool.open_pool(
        os.environ["DATABASE_URL"],
        max_conns=5,
        acquire_timeout=1,
        max_waiting=100,
        settings={"application_name": "notes", "statement_timeout": "30s"},
    ) as app.state.pool:
        await app.state.pool.execute(SCHEMA)
        yield


app = FastAPI(lifespan=lifespan)


async def transaction(request: Request) -> AsyncIterator[Transaction]:
    pool: Pool = request.app.state.pool
    async with pool.transaction() as tx:
        yield tx


# By default FastAPI ends a dependency after responding, too late to report a failed commit.
Tx = Annotated[Transaction, Depends(transaction, scope="function")]


@app.exception_handler(gpool.PoolTimeoutError)
@app.exception_handler(gpool.TooManyWaitersError)
@app.exception_handler(gpool.ConnectError)
async def unavailable(request: Request, error: Exception) -> JSONResponse:
    # The error's own text names hosts and SQL, which are not for clients.
    return JSONResponse({"detail": "try again shortly"}, 503, headers={"Retry-After": "1"})


@app.exception_handler(psycopg.errors.UniqueViolation)
async def conflict(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "that title is taken"}, 409)


@app.exception_handler(psycopg.DataError)
async def unstorable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "a value cannot be stored"}, 422)


@app.post("/notes", status_code=201)
async def add_note(draft: Draft, tx: Tx) -> Note:
    insert = "INSERT INTO notes (title, body) VALUES ($1, $2) RETURNING *"
    [note] = await tx.fetch(insert, draft.title, draft.body, into=Note)
    return note


@app.get("/notes/{note_id}")
async def get_note(note_id: int, tx: Tx) -> Note:
    # A Row is a tuple, so it would be serialised as a JSON list. `into` keeps the names.
    note = await tx.fetchrow("SELECT * FROM notes WHERE id = $1", note_id, into=Note)
    if note is None:
        raise HTTPException(404, "no such note")
    return note
