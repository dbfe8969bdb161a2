"""Fixes that change the weights of some stored `lm` and `grpo` runs."""

import json
from pathlib import Path

from everyrank.utils.corrections import Correction, Stored
from everyrank.utils.storage import Record


def _model(stored: Stored) -> Record:
    return stored.record["settings"]["model"]


def _json_in(path: Path) -> Record:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _is_finished(stored: Stored) -> bool:
    """Only then does its folder hold the tokenizer and the configuration."""
    return "weights_sha256" in stored.record


def _has_only_documents(stored: Stored) -> bool:
    return bool(stored.dataset["info"].get("only_documents"))


def _template_has_date(stored: Stored) -> bool:
    if _has_only_documents(stored):
        return False
    templates = stored.folder.glob("chat_template.*")
    return not _is_finished(stored) or any(b"strftime_now" in t.read_bytes() for t in templates)


def _merges_tied_weights(stored: Stored) -> bool:
    lora, earlier = _model(stored)["lora"], stored.record.get("starting_weights")
    targets = list(lora["targets"]) if lora["enabled"] and lora["merge"] else []
    if not lora["enabled"] and stored.record["settings"].get("init_from"):
        if not earlier:
            return True
        adapter = _json_in(Path(earlier).with_name("adapter_config.json"))
        targets = adapter.get("target_modules") or []
    return any(word in name for name in targets for word in ("head", "emb", "wte", "shared"))


def _may_adapt_experts(stored: Stored) -> bool:
    settings, model = stored.record["settings"], _model(stored)
    is_plain = model["sampler"] == "plain" or (model["sampler"], settings["device"]) == (
        "auto",
        "cpu",
    )
    if is_plain or not model["lora"]["enabled"]:
        return False
    adapter = _json_in(stored.folder / "adapter_config.json")
    return not adapter or bool(adapter.get("target_parameters"))


def _may_have_router_loss(stored: Stored) -> bool:
    if "output_router_logits" in (changes := _model(stored).get("config", {})):
        return bool(changes["output_router_logits"])
    if config := _json_in(stored.folder / "config.json"):
        return bool(config.get("text_config", config).get("output_router_logits"))
    if "model_type" in changes:
        return False
    adapter = _json_in(stored.folder / "adapter_config.json")
    return not adapter or bool(adapter.get("target_parameters"))


def _may_score_otherwise(stored: Stored) -> bool:
    return stored.dataset["settings"]["kind"] == "text" and not _has_only_documents(stored)


def _has_special_tokens_in_its_data(stored: Stored) -> bool:
    """Data that was prepared with these tokens has them in every sample, so the first will do."""
    tokenizer, data = _json_in(stored.folder / "tokenizer_config.json"), stored.record.get("data")
    if not (tokenizer and data and (train := Path(data) / "train").is_dir()):
        return False
    from everyrank.data.shards.reader import ShardDataset

    sample = ShardDataset(train)[0]
    texts = [str(sample[name]) for name in ("text", "question", "answer") if name in sample]
    tokens = [
        token for key in ("bos_token", "eos_token") if isinstance(token := tokenizer.get(key), str)
    ]
    return any(token in text for token in tokens for text in texts)


SPECIAL_TOKENS = Correction(
    "special_tokens",
    "a start or end token that the data has was added a second time",
    _has_special_tokens_in_its_data,
)
CHAT_TOKENS = Correction(
    "chat_tokens",
    "calls or the ends of turns had no loss, or messages of weight 0 had one",
    _may_score_otherwise,
)
TEMPLATE_DATE = Correction(
    "template_date", "the chat template wrote the day on which it ran", _template_has_date
)
TIED_MERGE = Correction(
    "tied_merge",
    "an adapter on one of two tied weights was merged into both",
    _merges_tied_weights,
)
EXPERT_ADAPTERS = Correction(
    "expert_adapters", "the merged sampler left out the adapters of experts", _may_adapt_experts
)
ROUTER_LOSS = Correction(
    "router_loss", "the load-balancing loss of the experts was left out", _may_have_router_loss
)
