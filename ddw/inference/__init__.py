"""A fitted model: its checkpoint, and running it over a volume."""
