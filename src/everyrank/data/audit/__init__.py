"""Reads every sample of a dataset before training, and reports what is damaged or missing."""
