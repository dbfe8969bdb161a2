"""everyrank inside other libraries: `ExactTrainer` for transformers."""
