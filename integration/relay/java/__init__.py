"""Tests that need Java, for a real Kafka broker or a real consumer. `make test-kafka` runs them."""
