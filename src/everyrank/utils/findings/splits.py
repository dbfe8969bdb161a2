"""Splits and leaks."""
