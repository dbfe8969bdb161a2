"""`everyrank reproduce`."""
