"""Meshes: `vertices` (V x 3, or T x V x 3), `faces` (F x 3) and a `caption`, maybe empty."""
