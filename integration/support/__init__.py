"""Real components that the tests start on loopback."""
