"""Renders a chat with its template, and finds where each part of it is in the text.

A template may trim, escape, move or leave out what it is given. So the chat is rendered a second
time with numbered markers around each part. A part whose markers are gone was left out.
"""

import inspect
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from everyrank.data.sources.text.chats import REASONING, Message
from everyrank.tasks.language.settings import LanguageModel
from everyrank.utils.errors import BadFile, describe

TOOLS = -1
"""The `message` of a part that is one of the chat's tools."""
_THINK_TAG = re.compile(r"(</?think>)")
# Markers go inside white space and these tags, which templates trim or look for.
_EDGES = re.compile(r"(\s*(?:<tool_response>)?)(.*?)((?:</tool_response>)?\s*)", re.DOTALL)

# transformers passes no function to a template, so a macro takes the place of its own.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes %}{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}"
)
_DATE_CODES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", "-d", "-m", "-H", "-I")]


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None
    """The record's `chat_template_kwargs`."""

    def up_to(self, count: int) -> "Chat":
        return self._replace(messages=self.messages[:count])


@dataclass
class Part:
    message: int
    kind: str
    """`text`, `reasoning`, `calls` or `tools`."""
    text: str
    start: int = -1
    end: int = -1
    """Both are places in the rendered text, or -1 if the part is not there."""


def common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class _Markers:
    def __init__(self, chat: Chat) -> None:
        self.parts: list[Part] = []
        # It sorts before letters and digits, so that marked keys keep their order.
        self._fence, source = "!!", json.dumps(chat)
        while self._fence in source:
            self._fence += "#"
        self._pattern = re.compile(rf"{self._fence}(\d+)([()]){self._fence}")
        self.chat = chat._replace(
            messages=[self._message(n, message) for n, message in enumerate(chat.messages)],
            tools=chat.tools and [self._named(TOOLS, "tools", tool) for tool in chat.tools],
        )

    def _mark(self, message: int, kind: str, text: str, both_ends: bool = True) -> str:
        before, words, after = _EDGES.fullmatch(text).groups()  # type: ignore[union-attr]
        if not words:
            return text
        opening, closing = (f"{self._fence}{len(self.parts)}{end}{self._fence}" for end in "()")
        self.parts.append(Part(message, kind, words))
        return f"{before}{opening if both_ends else ''}{words}{closing}{after}"

    def _named(self, message: int, kind: str, given: dict[str, Any]) -> dict[str, Any]:
        function = dict(given.get("function") or {})
        if not isinstance(function.get("name"), str):
            return given
        function["name"] = self._mark(message, kind, function["name"], both_ends=False)
        if isinstance(arguments := function.get("arguments"), dict):
            keys = [self._mark(message, kind, key, both_ends=False) for key in arguments]
            function["arguments"] = dict(zip(keys, arguments.values(), strict=True))
        return given | {"function": function}

    def _message(self, number: int, message: Message) -> Message:
        marked, pieces = dict(message), _THINK_TAG.split(message["content"])
        for place in range(0, len(pieces), 2):
            is_thought = message["role"] == "assistant" and "</think>" in pieces[place:]
            pieces[place] = self._mark(number, "reasoning" if is_thought else "text", pieces[place])
        marked["content"] = "".join(pieces)
        if keys := [key for key in REASONING if isinstance(message.get(key), str) and message[key]]:
            marked |= dict.fromkeys(keys, self._mark(number, "reasoning", message[keys[0]]))
        for key in ("tools", "functions"):  # Phi-4 and OLMo have them in a message.
            if isinstance(message.get(key), str):
                marked[key] = self._mark(number, "tools", message[key])
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._named(number, "calls", call) for call in calls]
        return marked

    def locate(self, marked: str, text: str) -> None:
        """Give each part its place in `text`, which is `marked` without markers, or nearly."""
        bare = self._pattern.sub("", marked)
        same_start, removed = common_length(bare, text), 0
        for match in self._pattern.finditer(marked):
            place, part = match.start() - removed, self.parts[int(match[1])]
            removed += len(match[0])
            if place > same_start:
                place = max(same_start, place + len(text) - len(bare))
            if match[2] == ")" and part.end < 0:
                part.end = place
                part.start = place - len(part.text) if part.start < 0 else part.start
            elif match[2] == "(" and part.start < 0:
                part.start = place

    def after_last(self, marked: str, message: int) -> str:
        """Return what follows the last part of a message."""
        ends = (
            m for m in self._pattern.finditer(marked) if self.parts[int(m[1])].message == message
        )
        return self._pattern.sub("", marked[max((m.end() for m in ends), default=0) :])


class Style(NamedTuple):
    """Templates disagree on how they want a message with calls, so each way is tried."""

    arguments_as_json: bool = False
    null_content: bool = False

    def of(self, message: Message) -> Message:
        styled = {k: v for k, v in message.items() if k != "weight" and v != []}
        if "tool_calls" not in styled:
            return styled
        styled["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return styled | ({"content": None} if self.null_content and not styled["content"] else {})

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        call = call | {"type": call.get("type", "function")}
        if not self.arguments_as_json:
            return call
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


class Template:
    """The tokenizer's chat template, or plain lines of text for a tokenizer without one."""

    def __init__(self, tokenizer: Any, wanted: LanguageModel, end_token: int) -> None:
        self._tokenizer, self._wanted, self._end_token = tokenizer, wanted, end_token
        self.exists = bool(tokenizer.chat_template)
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._not_from_data = {*own, "messages", "date_codes", "with_nulls"} - {"documents"}

    def _plain(self, messages: list[Message]) -> str:
        text = ""
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                text += f"\n{message['content']}{self._tokenizer.decode([self._end_token])}"
            else:
                text += ("\n\n" if number else "") + message["content"]
        return text

    def text(self, chat: Chat, as_prompt: bool, style: Style) -> str:
        if not self.exists:
            return self._plain(chat.messages) + ("\n" if as_prompt else "")
        if refused := self._not_from_data.intersection(chat.options or ()):
            raise BadFile(f"its chat_template_kwargs may not set {', '.join(sorted(refused))}")
        options: dict[str, Any] = {"enable_thinking": self._wanted.thinking} | (chat.options or {})
        messages = list(map(style.of, chat.messages))
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        if "strftime_now" in source:
            today, source = self._wanted.template_date, _FIXED_DATE + source
            options["date_codes"] = [(code, today.strftime(code)) for code in _DATE_CODES]
        if style.null_content:  # transformers removes a null content from the messages.
            source, options["with_nulls"] = "{% set messages = with_nulls %}" + source, messages
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=source,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=as_prompt,
                **options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadFile(f"the model's chat template refuses it ({describe(error)})") from error


class Rendered:
    """A chat as text, with the place of each part. It raises `BadFile` if one is left out."""

    def __init__(self, template: Template, chat: Chat, as_prompt: bool, style: Style) -> None:
        self._template, self._style, self._markers = template, style, _Markers(chat)
        self.text = template.text(chat, as_prompt, style)
        self._markers.locate(template.text(self._markers.chat, as_prompt, style), self.text)
        self.parts = [part for part in self._markers.parts if part.end >= 0]
        lost = [part for part in self._markers.parts if part.end < 0]
        # Many templates drop the reasoning of earlier turns, as they do when the model is used.
        last = len(chat.messages) - 1
        if lost := [part for part in lost if part.kind != "reasoning" or part.message == last]:
            who = "the chat template" if template.exists else "a model without a chat template"
            raise BadFile(f"{who} leaves out {', '.join(dict.fromkeys(_names(chat, lost)))}")
        written = json.dumps(chat)
        for message in chat.messages:
            for call in message.get("tool_calls") or ():
                as_python = str(arguments := call["function"]["arguments"])
                if arguments and as_python in self.text and as_python not in written:
                    raise BadFile("the chat template writes a call's arguments as Python, not JSON")

    @classmethod
    def of(cls, template: Template, chat: Chat, as_prompt: bool) -> "Rendered":
        has_calls = any(message.get("tool_calls") for message in chat.messages)
        ways, faults = (False, True) if has_calls else (False,), []
        for style in (Style(as_json, null) for as_json in ways for null in ways):
            try:
                return cls(template, chat, as_prompt, style)
            except BadFile as fault:
                faults.append(fault)
        # The way that came closest says best what is wrong.
        raise min(faults, key=lambda fault: (fault.__cause__ is not None, len(str(fault))))

    def ending(self, count: int, as_prompt: bool, after_message: int) -> str:
        """Render the first messages alone, and return what follows the parts of one of them."""
        marked = self._template.text(self._markers.chat.up_to(count), as_prompt, self._style)
        return self._markers.after_last(marked, after_message)


def _names(chat: Chat, parts: list[Part]) -> Iterator[str]:
    for part in parts:
        if part.message == TOOLS:
            yield "the tools"
        elif part.kind == "text":
            yield f"message {part.message + 1} ({chat.messages[part.message]['role']})"
        else:
            yield f"the {part.kind} of message {part.message + 1}"
