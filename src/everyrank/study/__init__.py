"""The study file: its schema, sweeps and digests. Nothing here imports torch."""
