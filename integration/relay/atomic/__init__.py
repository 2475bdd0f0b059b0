"""Tests that need NATS 2.12.1 or later, which has atomic batches. `make test-nats` runs them."""
