"""Schema tracking: the event triggers, their installation, and the messages that they write."""
