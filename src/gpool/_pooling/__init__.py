"""Who gets which connection. This package knows no SQL, and no database.

`Lender` is the way in: it lends connections and takes them back. Behind it, `ConnectionSet`
opens, cleans and closes them, `Waiters` queues the callers, `Leases` records who holds what,
and the maintainer task does whatever falls due with time.
"""
