"""Leases, transactions and row streams, for any database.

A vendor writes a `Session`, which is one connection to its server, and public classes that
pass their calls to a `Runner`. There are three runners, and each stands on the one before:

- `Client` runs each call on whichever pooled connection is free.
- `Lease` runs calls on one connection, for one task at a time.
- `Transaction` runs them on a lease, while its level of the transaction is open.
"""

from .blocks import LeaseBlock, TransactionBlock
from .client import Client, open_client
from .lease import Lease, SetUpLease
from .request import Request
from .runner import Runner
from .session import Session
from .stream import RowStream, Source
from .transaction import Transaction

__all__ = [
    "Client",
    "Lease",
    "LeaseBlock",
    "Request",
    "RowStream",
    "Runner",
    "Session",
    "SetUpLease",
    "Source",
    "Transaction",
    "TransactionBlock",
    "open_client",
]
