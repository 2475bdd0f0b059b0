"""One bug for each rule of loads in chunks. The run must catch them all."""

import re

from gpool.postgres._catalog import activity
from gpool.postgres._loading import chunk_reader
from gpool.postgres._loading.chunk import Edits
from gpool.postgres._loading.chunk_loader import ChunkLoader
from gpool.postgres._loading.chunked_load import ChunkedLoad

real_query = chunk_reader.query


def nothing(*args):
    pass


async def no_writers(*args):
    return {}


async def all_is_seen(*args):
    return True


async def query_without_lock(link, sql):
    return await real_query(link, re.sub(r"SELECT .* LIMIT 0;", "", sql))


def forget_new_key(self, event, was, now, values, lsn):
    self._leave(was)
    self._leave(now)


BUGS = {
    "no wait for open writers": (activity, "writers", no_writers),
    "no wait for commits to be seen": (ChunkLoader, "_is_seen", all_is_seen),
    "a snapshot older than the lock": (chunk_reader, "query", query_without_lock),
    "updates are not merged": (Edits, "update", nothing),
    "updated rows are dropped": (Edits, "update", lambda self, key, *_: self.remove(key)),
    "deleted rows stay": (Edits, "remove", nothing),
    "a truncate leaves the chunk": (Edits, "truncate", nothing),
    "a moved row is not missed": (ChunkedLoad, "_arrive", forget_new_key),
}
