"""The ways in which ranks share a step. `base.Strategy` also owns the optimizer."""
