"""The part of the fault run that makes one load after another, and checks each."""
