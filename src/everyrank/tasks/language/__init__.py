"""What the tasks that use transformers have in common."""
