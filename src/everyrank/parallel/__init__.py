"""Ranks, the strategies by which they share a step, and tensor-parallel plans."""
