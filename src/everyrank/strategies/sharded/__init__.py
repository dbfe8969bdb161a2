"""`exact` with `shard_weights`."""
