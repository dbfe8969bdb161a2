"""Text: each sample has a `text`, or the `messages` of a chat."""
