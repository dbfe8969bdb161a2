"""`everyrank doctor`: tests a machine on generated data, with no download."""
