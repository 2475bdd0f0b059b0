"""The relay under load and faults, into a cluster of NATS or Kafka. `make relay-faults` runs it."""
