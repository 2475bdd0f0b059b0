"""The relay beside a real Debezium. `make debezium` runs it."""
