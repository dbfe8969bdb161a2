"""Music: each piece is a sample with its `tokens`, and with `melody` its two parts."""
