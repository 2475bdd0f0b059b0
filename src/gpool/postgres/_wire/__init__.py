"""libpq on trio: the only code that touches a socket."""
