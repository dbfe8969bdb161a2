"""Tiny models from bare configurations, and samples for them."""

from everyrank.tasks.base import SampleSpan
from everyrank.tasks.lm.settings import Lm
from everyrank.tasks.lm.task import LmTask

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
_HEADS = _SIZES | {"num_attention_heads": 2}
_LLAMA = _HEADS | {"intermediate_size": 24, "num_key_value_heads": 1}
CONFIGS = {
    "llama": _LLAMA,
    "gpt2": _HEADS | {"n_positions": 64},
    "mistral": _LLAMA | {"sliding_window": 4},
    "mixtral": _LLAMA
    | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 2.0},
    "bloom": _HEADS,
    "mamba": _SIZES | {"state_size": 4},
}
DOCUMENTS = [{"text": text} for text in ("The first one.", "Two", "And a third, naïve one")]


def lm_model(kind="llama", **keys):
    return {"config": {"model_type": kind, **CONFIGS[kind]}, "max_seq_len": 64} | keys


def lm_task(model, packs=False, **settings):
    given = {"task": "lm", "dataset": "d", "model": model} | settings
    return LmTask(Lm.model_validate(given), {"only_documents": packs})


def whole(task, sample):
    return SampleSpan(sample, 0, len(task.encoder.encode(sample).tokens))


def packed_batch(task):
    row = [whole(task, sample) for sample in DOCUMENTS]
    return task.prepare([row, row[:0:-1]], training=True)
