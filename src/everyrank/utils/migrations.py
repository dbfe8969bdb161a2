"""Brings what earlier releases stored into today's form, in memory. The files stay as they are.

The releases are the commits 7ebf85f, 68737ac and 4554455.
"""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from everyrank.utils.settings import merged

Record = dict[str, Any]

# What runs did before these were keys, where today's default is another.
_BEFORE_IT_WAS_A_KEY: dict[str, Record] = {
    "piano": {
        "model": {"shuffle_rows": False, "pitch_classes": False, "accompany": {"guidance": 0.0}}
    },
    "mlp": {"model": {"activation": "none"}},
}


def run_record(record: Record) -> Record:
    """Migrate what a result, a checkpoint or a use of `keep` says that its run was made from."""
    if "results_version" in record:
        return record
    task = record["settings"]["task"]
    if "code" in record:  # Of everyrank's modules it has one digest, or only the edited ones.
        code = {k: v for k, v in record["code"].items() if k.partition("/")[0] != "everyrank"}
    else:  # 7ebf85f has one digest for all code, in which an edit of the user's may hide.
        code = {"the task": record["source_digest"]} if ".py:" in task else {}
    before = {"tensor_slices": None} | _BEFORE_IT_WAS_A_KEY.get(task, {})
    is_before_language_fixes = task in ("lm", "grpo") and "corrections" not in record
    return (
        {"inputs": {}}
        | record
        | {
            "settings": merged(before, record["settings"]),
            "code": code,
            "results_version": 0 if is_before_language_fixes else 1,
        }
    )


def with_new_keys(stored: Record, block: BaseModel) -> Record:
    """Give the keys that a later release has added their defaults."""
    filled = dict(stored)
    for key, field in type(block).model_fields.items():
        if key not in stored:
            filled[key] = to_jsonable_python(field.get_default(call_default_factory=True))
        elif isinstance(inner := getattr(block, key), BaseModel) and isinstance(stored[key], dict):
            filled[key] = with_new_keys(stored[key], inner)
    return filled


def knows_codes_as_numbers(dataset: Record) -> bool:
    """Whether a table's record is from before 4554455, which read `007` as `7`."""
    return dataset["version"] == 1 and "table-values-as-written" not in dataset.get(
        "corrections", ()
    )


def history(stored: Record) -> Record:
    """Checkpoints of version 1 held all of the history themselves."""
    evaluations = stored["evaluations"]
    return stored | {
        "evaluations": [
            {key: value for key, value in entry.items() if isinstance(value, int | float)}
            for entry in evaluations
        ],
        "world_sizes": [max(entry["rank"] for entry in stored["work"]) + 1],
        "step": len(stored["steps"]),
        "last_evaluation": evaluations[-1] if evaluations else None,
    }


def check(stored: Record) -> Record:
    """7ebf85f had no `applies`, and said it in the detail."""
    detail = stored["detail"]
    is_idle = "nothing to compare" in detail or "every gradient was zero" in detail
    return stored | {"applies": stored.get("applies", not (is_idle and stored["passed"]))}


def warnings(record: Record) -> list[Record]:
    """Up to 4554455, a finding was a bare sentence."""
    finding = {"code": "other", "level": "warning", "allowed": False}
    return [finding | {"message": sentence} for sentence in record.get("warnings", ())]


def tied_weights(stored: Record, ties: dict[str, str], names: Collection[str]) -> Record:
    """68737ac kept weights tied that a merged adapter now unties, and stored one of them."""
    untied = dict(stored)
    for pair in ties.items():
        if len(found := set(pair) & stored.keys()) == 1 and all(name in names for name in pair):
            untied |= dict.fromkeys(pair, stored[found.pop()])
    return untied


def settings_to_replay(record: Record) -> Record:
    """Up to 4554455, a run without a validation split chose by its test loss."""
    settings, scores = run_record(record)["settings"], record.get("metrics", ())
    if settings["task"] == "lm":  # And special strings in documents were tokens.
        settings = merged({"model": {"special_strings": "tokens"}}, settings)
    chose_on_test = "best_step" in scores and "validation_loss" not in scores
    return (
        settings | {"best_by": settings.get("best_by") or "test_loss"}
        if chose_on_test
        else settings
    )
