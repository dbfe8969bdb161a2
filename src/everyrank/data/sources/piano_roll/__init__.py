"""Piano rolls in NumPy files. They become the same samples as `midi` with a `melody`."""
