"""Small things that know nothing of databases."""
