"""gpool beside its peers: `make bench`. docs/performance.md gives the method."""
