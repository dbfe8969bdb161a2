"""Prompts: each sample has a `question` and a reference `answer`."""
