"""Using a finished run: loading its model, predicting, and scoring other data."""
