"""Evidence that the data is whole and that a run is right."""
