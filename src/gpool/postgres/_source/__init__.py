"""The server that a stream reads: its options, connections to it, its history and outages."""
