"""WebDataset: each sample has one field for each extension, such as `jpg` and `cls`."""
