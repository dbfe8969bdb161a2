"""Checks a chat, and gives it the form that chat templates take."""

from typing import Any

from everyrank.utils.errors import BadFile

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _message(given: Any) -> dict[str, Any]:
    if isinstance(given, dict) and "role" not in given and {"from", "value"} <= given.keys():
        return _message(
            {"role": _SHAREGPT_ROLES.get(given["from"], given["from"]), "content": given["value"]}
        )
    if not isinstance(given, dict) or not str(given.get("role") or "").strip():
        raise BadFile('has a message without a role; write {"role": ..., "content": ...}')
    if not isinstance(given.get("content"), str) and not given.get("tool_calls"):
        raise BadFile("has a message whose content is not text")
    # Parquet gives each message the keys of all the others, as nulls.
    others = {key: value for key, value in sorted(given.items()) if value is not None}
    role = str(others.pop("role")).strip().lower()
    return {"role": role, "content": ""} | others


def messages_of(chat: list[Any]) -> list[dict[str, Any]]:
    return [_message(given) for given in chat]
