"""The PostgreSQL vendor."""
