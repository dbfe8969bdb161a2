"""Users' files to samples, and samples to shards."""
