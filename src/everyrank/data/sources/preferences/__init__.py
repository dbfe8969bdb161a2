"""Preferences: each sample has a prompt, and a `chosen` and a `rejected` answer."""
