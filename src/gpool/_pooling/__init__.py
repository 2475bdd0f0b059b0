"""The vendor-neutral pool. It knows a `Driver`, and no SQL."""
