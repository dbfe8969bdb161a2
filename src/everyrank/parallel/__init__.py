"""Ranks, the watchdog over them, and the strategies by which they share a step."""
