"""Starts ranks under torchrun, and sees to it that they end."""
