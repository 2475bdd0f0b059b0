"""The `open_*` functions and the engine. They import a vendor only when it is asked for."""
