"""Images: each sample has an `image` (height x width x channels, uint8) and a `label`."""
