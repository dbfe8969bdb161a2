"""Reads the layouts that chats come in, into the one form that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.records.json_file import as_json
from everyrank.data.sources.records.samples import Fields
from everyrank.utils.errors import BadFile

Message = dict[str, Any]
REASONING = ("reasoning_content", "thinking", "reasoning")
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

_OTHER_NAMES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"),
    "tool": ("observation", "function", "function_response", "tool_response", "tool_result"),
    "function_call": ("tool_call",),
}
_ROLE_OF = {name: role for role, names in _OTHER_NAMES.items() for name in names}
_KEYS_READ = (*REASONING, "tool_calls", "function_call", "tool_call_id", "tools")
_SQL_NULLS = ("", "NULL", "null", "\\N")
_TEXT_PARTS = ("text", "input_text", "output_text")
# pandas writes an array of messages with a line break in place of each comma.
_ARRAY_GAP = re.compile(r"\}\n \{")


def _parsed(value: Any, description: str) -> Any:
    """Undo what CSV and SQL do to a list or a dict: JSON in a string, or Python's `repr`."""
    if not isinstance(value, str):
        return value
    if value.strip() in _SQL_NULLS:
        return None
    with suppress(ValueError, RecursionError):
        return as_json(json.loads(value, strict=False))
    try:
        return as_json(ast.literal_eval(_ARRAY_GAP.sub("}, {", value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise BadFile(f"{description} is not JSON; write it with json.dumps") from error


def _entries(value: Any, description: str) -> list[Any]:
    value = _parsed(value, description)
    entries = value if isinstance(value, list) else [] if value is None else [value]
    # Hugging Face's `datasets` stores each entry of an uneven list as JSON.
    return [
        _parsed(entry, description) if isinstance(entry, str) and entry[:1] == "{" else entry
        for entry in entries
    ]


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Parquet gives each dict the keys of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_nulls(entry, keep) for entry in value]
    if not isinstance(value, dict):
        return value
    return {k: _without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}


def is_chat(value: Any) -> bool:
    """Whether a field's value is a list of messages, or such a list in a string."""
    if isinstance(value, str):
        return bool(re.match(r"""\s*\[\s*"?\{.*["'](role|from)\\?["']\s*:""", value, re.DOTALL))
    return isinstance(value, list) and any(
        isinstance(entry, dict) or is_chat(f"[{entry}") for entry in value
    )


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadFile('has a tool call without a name; write {"name": ..., "arguments": ...}')
    arguments = function.get("arguments", function.get("parameters"))
    arguments = _parsed(arguments, "a tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise BadFile("has a tool call whose arguments are not a JSON object")
    if function is not given:
        return given | {"function": function | {"arguments": arguments}}
    known_id = {"id": given["id"]} if given.get("id") else {}
    return known_id | {
        "type": "function",
        "function": {"name": given["name"], "arguments": arguments},
    }


def _tools(given: Any) -> list[dict[str, Any]]:
    tools = _without_nulls(_entries(given, "the list of tools"), keep=("default", "const"))
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadFile("has a tool that is not a JSON object")
    bare = ("name" in tool and "function" not in tool for tool in tools)
    return [
        {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        if is_bare
        else tool
        for tool, is_bare in zip(tools, bare, strict=True)
    ]


def _joined(parts: list[Any]) -> Message:
    message = {"content": ""}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        key = "content" if kind in _TEXT_PARTS else "reasoning_content" if kind in REASONING else ""
        text = part.get("text", part.get(kind))
        if not key or not isinstance(text, str):
            raise BadFile(f"has a content part of the type '{kind}', and only text can be read")
        message[key] = message.get(key, "") + text
    return message


def _is_unscored(message: Message) -> bool:
    """OpenAI and Mistral write `weight: 0`, and axolotl `train: false`."""
    weight = message.get("weight")
    if weight not in (None, "", 0, 1, "0", "1"):
        raise BadFile(f"has a message of weight {weight!r}; a weight has to be 0 or 1")
    return weight in (0, "0") or any(message.get(key) in (0, "0") for key in ("train", "training"))


def _message(given: Any, record: Fields) -> Message:
    if not isinstance(given, dict) or not str(given.get("role") or given.get("from") or "").strip():
        raise BadFile('has a message without a role; write {"role": ..., "content": ...}')
    message = {key: value for key, value in given.items() if value is not None}
    is_sharegpt = "role" not in message
    speaker = str(message.pop("from" if is_sharegpt else "role")).strip().lower()
    role = _ROLE_OF.get(speaker, speaker)
    is_unscored = role in ("assistant", "function_call") and _is_unscored(message)
    if is_sharegpt:
        content = message.pop("value", None)
        record.unused_in_messages |= message.keys() - {*_KEYS_READ, "weight", "train", "training"}
        message = {key: message[key] for key in _KEYS_READ if key in message}
    else:
        content = message.pop("content", None)
    if role == "function_call":
        role, message["tool_calls"], content = "assistant", content, ""
    if calls := message.pop("function_call", None) or message.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in _entries(calls, "a list of tool calls")]
    if isinstance(given.get("tool_calls"), str) and not message["tool_calls"]:
        del message["tool_calls"]
    is_parts = isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content
    )
    if role == "tool" and content is not None and not (isinstance(content, str) or is_parts):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        message = _joined(content) | message
    elif isinstance(content, str):
        message["content"] = content
    elif content is not None or not any(map(message.get, ("tool_calls", *REASONING))):
        raise BadFile("has a message whose content is not text")
    if is_unscored:
        message = {k: v for k, v in message.items() if k not in ("train", "training")} | {
            "weight": 0
        }
    return {"role": role, "content": ""} | dict(sorted(message.items()))


def messages_of(value: Any, record: Fields) -> list[Message]:
    messages: list[Message] = []
    for given in _entries(as_json(value), "its list of messages"):
        message = _message(_without_nulls(given) if record.has_padding else given, record)
        # ShareGPT gives each call a message of its own, after any words that go with it.
        is_call = str(given.get("from") or given.get("role")).lower().endswith("_call")
        if is_call and messages and messages[-1]["role"] == "assistant":
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            merged = dict(sorted((message | messages.pop() | {"tool_calls": calls}).items()))
            message = {"role": "assistant", "content": ""} | merged
        messages.append(message)
    if not messages:
        raise BadFile("has no messages")
    return messages


def chat_of(messages: list[Message], record: Fields) -> Sample:
    """Return a sample's fields, with all that the record says about its chat."""
    system = record.first_of("system", "system_prompt")
    if system is not None and not isinstance(system, str):
        raise BadFile("has a system prompt that is not text")
    if system and system.strip() not in _SQL_NULLS:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"].strip() != system.strip():
            raise BadFile("has a system prompt in a field, and another in its messages; keep one")
    tools = as_json(record.first_of("tools", "functions"))
    tools = _without_nulls(tools) if record.has_padding else tools
    if isinstance(messages[0].get("tools"), list):
        tools = tools or messages[0]["tools"]
        del messages[0]["tools"]
    options = _parsed(as_json(record.first_of("chat_template_kwargs")), "chat_template_kwargs")
    if options and not isinstance(options, dict):
        raise BadFile("its field 'chat_template_kwargs' is not a JSON object")
    if unknown := {message["role"] for message in messages} - set(ROLES):
        record.unknown_roles |= unknown
    fields = {
        "messages": messages,
        "tools": _tools(tools),
        "chat_template_kwargs": _without_nulls(options),
    }
    return {name: value for name, value in fields.items() if value}
