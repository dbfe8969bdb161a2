"""What a model needs when it comes from a bare configuration."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedTokenizerFast

from everyrank.tasks.language.task import refuse_unknown_keys
from everyrank.utils.errors import StudyError, describe, suggest

_END = "<|endoftext|>"


def byte_tokenizer() -> Any:
    """One token for each byte of UTF-8, and one that ends a text."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: n for n, letter in enumerate([*letters, _END])}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=_END)


def keys_from(tokenizer: Any) -> dict[str, Any]:
    special = (f"{name}_token_id" for name in ("bos", "eos", "pad"))
    return {"vocab_size": len(tokenizer)} | {key: getattr(tokenizer, key) for key in special}


def bare_config(given: dict[str, Any], tokenizer: Any) -> Any:
    keys = dict(given)
    kind = str(keys.pop("model_type", None))
    if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StudyError(
            f"model.config.model_type: transformers has no causal model '{kind}'; "
            f"{suggest(kind, ['llama', 'gpt2', 'qwen3', 'mistral', 'gpt_neox'])}"
        )
    refuse_unknown_keys(CONFIG_MAPPING[kind](), keys)
    try:
        return CONFIG_MAPPING[kind](**keys_from(tokenizer) | keys)
    except Exception as error:  # Its validators raise classes of their own.
        raise StudyError(f"model.config: transformers refuses it: {describe(error)}") from error
