"""The shard format, its readers, and the order in which samples are read."""
