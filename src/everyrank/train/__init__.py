"""One run: `job` sets it up, `loop` runs it, and `step` is one update."""
