"""Tasks: a plain one-device model, its loss and its evaluation. None knows of ranks."""
