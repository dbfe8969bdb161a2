"""`dpo`: direct preference optimization of a causal language model."""
