"""A user's own map-style Dataset: each item is a sample."""
