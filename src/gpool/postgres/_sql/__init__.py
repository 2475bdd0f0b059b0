"""What the pool and CDC share above the wire: quoted names, and catalog look-ups."""
