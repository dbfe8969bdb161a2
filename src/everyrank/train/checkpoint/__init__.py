"""Writing, choosing and resuming checkpoints."""
