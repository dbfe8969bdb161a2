"""Errors, storage, progress and settings, for every other package. Nothing here imports torch."""
