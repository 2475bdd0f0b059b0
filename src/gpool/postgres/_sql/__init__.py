"""What the pool and CDC share above the wire: names, values and one-shot statements."""
