"""`lm`: next-token training of a Hugging Face causal model, on documents, prompts or chats."""

from everyrank.utils.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"LmTask": "everyrank.tasks.lm.task"})
