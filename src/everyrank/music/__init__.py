"""Music from a trained `piano` model, and the n-gram models to measure it against."""
