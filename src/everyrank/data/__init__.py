"""From users' files to audited shards."""
