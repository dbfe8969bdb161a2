"""`lm`: next-token training of a Hugging Face causal model, on documents, prompts or chats."""

from everyrank.exports import on_first_use

__getattr__ = on_first_use(__name__, {"LmTask": "everyrank.tasks.lm.task"})
