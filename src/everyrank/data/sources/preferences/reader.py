"""Reads `kind: preferences`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.base import Blank, Item, Reader, Source
from everyrank.data.sources.preferences.settings import Preferences
from everyrank.data.sources.prompts.reader import item_of, small_sums
from everyrank.data.sources.records.files import open_files
from everyrank.data.sources.records.samples import Fields, has_no_field, one_sample_a_record
from everyrank.data.sources.text.chats import Message, chat_of, is_chat, messages_of
from everyrank.utils.errors import BadFile

# What both answers begin with may reach into them, and would differ among a question's pairs.
_ASKED = re.compile(r".*\b(?i:assistant):|.*[?\n]|.*", re.DOTALL)


def _prompt_in(record: Fields) -> Any:
    if (prompt := record.first_of("prompt", "question", "query", "problem")) is not None:
        return prompt
    parts = list(filter(None, map(record.first_of, ("instruction", "input"))))
    return "\n\n".join(map(str, parts)) if parts[1:] else next(iter(parts), None)


def _as_messages(value: Any, role: str, record: Fields) -> list[Message]:
    if isinstance(value, str) and not is_chat(value):
        return [{"role": role, "content": value}]
    return messages_of(value, record)


def _of_strings(prompt: str | None, chosen: str, rejected: str) -> Sample:
    if prompt is None:
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt:
        raise BadFile("has no prompt, and its answers do not begin with one; name it with  prompt:")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _of_chats(prompt: Any, answers: list[Any], record: Fields) -> Sample:
    chosen, rejected = (_as_messages(answer, "assistant", record) for answer in answers)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    # UltraFeedback has the prompt as text, and again at the start of both chats.
    repeats_prompt = any(message["role"] == "user" for message in chosen[:shared])
    before = [] if repeats_prompt or prompt is None else _as_messages(prompt, "user", record)
    chat, chosen, rejected = before + chosen[:shared], chosen[shared:], rejected[shared:]
    if not chat or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
        raise BadFile("its chosen and rejected are not two answers of the assistant to one prompt")
    return chat_of(chat, record) | {"chosen": chosen, "rejected": rejected}


class PreferencesReader(Reader):
    dataset: Preferences

    def open_bundled(self) -> Source:
        def pair(question: str, answer: int, identity: str) -> Item:
            wrong = answer + (1, -1, 2, -2)[answer * len(question) % 4]
            chosen, rejected = ([{"role": "assistant", "content": str(n)}] for n in (answer, wrong))
            asked = {"messages": [{"role": "user", "content": question}]}
            return item_of(asked | {"chosen": chosen, "rejected": rejected}, identity)

        return Source(pair(*found) for found in small_sums())

    def open_files(self, files: dict[str, Path]) -> Source:
        chosen, advice = self.dataset.chosen, "Name its columns with  chosen:  and  rejected:"
        lacking = partial(has_no_field, chosen, advice)
        opened = open_files(self, files, [chosen], lacking, numbers_as_text=True)
        return Source(one_sample_a_record(self, opened, self._read), files_read=opened)

    def _read(self, record: Fields, split: str | None) -> Item:
        name = self.dataset.prompt
        answers = [record.field(getattr(self.dataset, key), key) for key in ("chosen", "rejected")]
        prompt = _prompt_in(record) if name == "prompt" else record.field(name, "prompt")
        if not all(isinstance(answer, str | list | dict) for answer in answers):
            raise BadFile("has a chosen or a rejected that is neither text nor messages")
        if answers[0] == answers[1]:
            raise Blank("has the same answer as chosen and as rejected")
        given = answers if prompt is None else [prompt, *answers]
        if all(isinstance(value, str) and not is_chat(value) for value in given):
            fields = _of_strings(prompt, *answers)
            asked = prompt or _ASKED.findall(fields["prompt"].lstrip())[0]
            return item_of(fields, asked.strip(), split)
        fields = _of_chats(prompt, answers, record)
        *earlier, last = fields["messages"]
        # As for `prompts`, so that a question counts as trained on in either kind of dataset.
        return item_of(
            fields, str(fields["messages"]) if earlier else last["content"].strip(), split
        )
