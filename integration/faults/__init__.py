"""A seeded run of overlapping faults over the whole library: `make faults`."""
