"""Music: each piece is a sample with its `tokens`."""
