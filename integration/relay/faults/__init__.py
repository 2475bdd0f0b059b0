"""The relay under load and faults, into a JetStream cluster. `make relay-faults` runs it."""
