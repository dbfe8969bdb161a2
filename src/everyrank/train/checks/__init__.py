"""The checks that every run makes of itself."""
