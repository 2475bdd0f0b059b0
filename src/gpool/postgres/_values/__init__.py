"""Arguments in and rows out, and what gpool reads from SQL text. Nothing here does I/O."""
