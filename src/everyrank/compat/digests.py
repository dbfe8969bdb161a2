"""Recomputes the digests by which release 68737ac recognised its shards, audits and kept runs.

They covered everyrank's own code. `code_68737ac.json` has that part of them, for each dataset
kind and for Python 3.11 to 3.14, whose syntax trees print differently.
"""

import json
from pathlib import Path

from everyrank.utils.settings import flattened, merged
from everyrank.utils.storage import Record, digest_of

_NOT_IN_A_RECIPE = {"resources", "stall_timeout", "cache_mb", "keep_checkpoints", "trackers"}
_NOT_IN_A_RECIPE |= {"check_repeatable", "workers", "also_test_on", "dataset", "init_from"}
_NOT_IN_A_RECIPE |= {"inputs", "sweep", "variants"}
_RESUMABLE = {"world_size", "nodes", "share_gpus", "checkpoint_every"}
_RESUMABLE |= {"shard_weights", "parity_steps"}


def _code_of(job: str) -> list[str]:
    return json.loads(Path(__file__).with_name("code_68737ac.json").read_bytes())[job]


def with_its_keys(values: Record, changed: Record, stored: Record) -> Record:
    """Leave out the keys that stored settings lack, unless they are `changed` from the default."""

    def known(now: Record, then: Record) -> Record:
        return {
            key: known(value, then[key]) if type(value) is type(then[key]) is dict else value
            for key, value in now.items()
            if key in then
        }

    return merged(known(values, stored), changed)


def dataset_digests(values: Record, user_code: dict[str, str]) -> set[str]:
    return {digest_of([values, user_code | {"everyrank": code}]) for code in _code_of("shard")}


def audit_digests(settings: Record, dataset_digest: str) -> set[str]:
    return {digest_of([settings, dataset_digest, {"everyrank": c}]) for c in _code_of("audit")}


def recipe_digest(values: Record, code: Record, inputs: Record, to_resume: bool) -> str:
    left_out = _NOT_IN_A_RECIPE | (_RESUMABLE if to_resume else set())
    flat = flattened({key: value for key, value in values.items() if key not in left_out})
    settings = {key: value for key, value in flat.items() if not key.startswith("model.generate.")}
    return digest_of({"settings": settings, "code": code, "inputs": inputs})
