"""transformers' Trainer on `Steps`. It needs no study or shards."""
