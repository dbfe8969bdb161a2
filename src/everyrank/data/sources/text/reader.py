"""Reads `kind: text`."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath

from everyrank.data.shards.codec import Sample
from everyrank.data.sources.base import (
    Blank,
    Item,
    Reader,
    Rejected,
    Source,
    by_content,
    or_rejected,
)
from everyrank.data.sources.causes import abridged
from everyrank.data.sources.named_splits import NamedSplits, splits_of_files
from everyrank.data.sources.records.files import SUFFIXES, open_files, with_format
from everyrank.data.sources.records.samples import Fields, has_no_field, one_sample_a_record
from everyrank.data.sources.text import plain
from everyrank.data.sources.text.chats import ROLES, chat_of, is_chat, messages_of
from everyrank.data.sources.text.settings import Text
from everyrank.utils.compression import plain_name
from everyrank.utils.errors import BadFile, DataError
from everyrank.utils.findings.reading import DOCUMENTS_BESIDE_RECORDS

_EXTENSIONS = ("txt", "text", "md", "rst")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_FIELDS = ("text", *_CHAT_FIELDS, "completion")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_FEW_FILES, _RUNS = 10, 20
_NAME_THE_FIELD = (
    "Name the text's column with  field: . For questions and answers, use  kind: prompts  with  "
    "question:  and  answer:"
)


def _source(
    reader: Reader, items: Iterable[Item | Rejected], files_read: Collection[str] | None = None
) -> Source:
    """Note whether there is any chat, which a task may not cut into rows as it does a document."""
    info, of_chats = {"only_documents": True}, reader.seen["chat_fields"]

    def noting_chats() -> Iterator[Item | Rejected]:
        for item in items:
            if isinstance(item, Item):
                of_chats.update(item.fields.keys() & {"messages", "loss_from"})
            yield item
        info["only_documents"] = not of_chats

    return Source(noting_chats(), info=info, files_read=files_read)


def _default_field(record: Fields) -> str | None:
    """None stands for TRL's `prompt` and `completion`."""
    found = [name for name in _FIELDS if record.get(name)]
    chat = next((name for name in _CHAT_FIELDS if is_chat(record.get(name))), None)
    if chat and "text" in found:
        raise BadFile(
            f"has both 'text' and '{chat}'; choose one with the dataset's key  field: {chat}  or  "
            "field: text"
        )
    if found[:1] == ["completion"] and "prompt" in record:
        return None
    if not found and "text" not in record and "completion" in record:
        raise BadFile("its field 'completion' is empty")
    return found[0] if found and found != ["completion"] else "text"


def _prompt_and_completion(record: Fields) -> Sample:
    """As in TRL, two strings are joined as they are, and only the completion has a loss."""
    prompt, completion = record.field("prompt", "field"), record.field("completion", "field")
    if not is_chat(prompt) and not is_chat(completion):
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise BadFile("its prompt and completion hold neither text nor messages")
        if not record.first_of("system", "system_prompt", "tools"):
            return {"text": prompt + completion, "loss_from": len(prompt)}
    asked, answered = (
        messages_of(value if is_chat(value) else [{"role": role, "content": value}], record)
        for role, value in (("user", prompt), ("assistant", completion))
    )
    asked = [m | {"weight": 0} if m["role"] == "assistant" else m for m in asked]
    return chat_of([*asked, *answered], record)


def _with_answer(chat: Sample) -> Sample:
    roles = {message["role"] for message in chat["messages"]}
    if "assistant" not in roles and (unknown := sorted(roles - set(ROLES))):
        raise BadFile(
            f"has no answer to learn, since the roles {abridged(map(repr, unknown))} are unknown; "
            "call the one who answers assistant"
        )
    return chat


class TextReader(Reader):
    dataset: Text

    def open_bundled(self) -> Source:
        from everyrank.data.sources.text.python_docs import documents

        return _source(self, (by_content({"text": text}, None, name) for name, text in documents()))

    def _documents(self, files: dict[str, Path]) -> dict[str, Path]:
        """Return the plain text files. A source's only file is one, whatever it is called."""
        extensions = self.dataset.extensions
        if len(files) == 1 and (extensions or not with_format(files, SUFFIXES)):
            return files
        endings = [
            f".{end.lower().lstrip('.')}"
            for end in (_EXTENSIONS if extensions is None else extensions)
        ]
        named = with_format(files, endings)
        return {
            name: path
            for name, path in files.items()
            if (name in named or ("." in endings and not PurePosixPath(plain_name(name)).suffix))
            and not _ABOUT_THE_DATA.fullmatch(name)
            and (name == plain_name(name) or plain_name(name) not in files)
        }

    def open_files(self, files: dict[str, Path]) -> Source:
        dataset, documents, records = self.dataset, self._documents(files), {}
        if not dataset.extensions:
            wanted = [dataset.field] if dataset.field else _FIELDS
            lacking = partial(has_no_field, wanted[0], _NAME_THE_FIELD)
            records = open_files(self, files, wanted, lacking, documents=documents.values())
        if not records and not documents:
            raise DataError(
                f"{dataset.source}: no file is read as text, of {abridged(files)}. "
                "Check source and kind, or list the files' endings, as in  extensions: [log, '']  "
                "where '' stands for none."
            )
        if records and (dataset.field or dataset.keep or dataset.split.columns):
            documents = {}  # They have no fields.
        if documents and dataset.keep:
            raise DataError(
                f"{dataset.source}: is read as plain text, which has no fields. Remove keep."
            )
        if records and documents:
            DOCUMENTS_BESIDE_RECORDS.report(
                f"{abridged(documents)}: read as documents, beside the records of "
                f"{abridged(records, 1)}. To leave them out, add  extensions: []"
            )
        items = one_sample_a_record(self, records, self._from_record, documents)
        starting = self.part.whole_files({n: file.path for n, file in records.items()} | documents)
        own = [name for name in starting if name in documents]
        return _source(self, chain(items, self._from_files(documents, own)), [*records, *documents])

    def _from_record(self, record: Fields, split: str | None) -> Item:
        name = self.dataset.field or _default_field(record)
        if name is None:
            return by_content(_prompt_and_completion(record), split)
        value = record.field(name, "field")
        is_list = isinstance(value, list) and bool(value)
        looks_like_list = name in _CHAT_FIELDS and str(value).lstrip().startswith("[")
        if is_list or looks_like_list or (name != "text" and is_chat(value)):
            return by_content(_with_answer(chat_of(messages_of(value, record), record)), split)
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            raise Blank(f"its field '{name}' is blank")
        if not isinstance(value, str):
            raise BadFile(f"its field '{name}' holds neither text nor messages")
        return by_content({"text": value}, split)

    def _from_files(self, files: dict[str, Path], own: list[str]) -> Iterator[Item | Rejected]:
        splits = splits_of_files(files)
        names, is_cut_up = list(map(plain_name, files)), self.dataset.sample_per != "file"
        has_many = len(files) >= _FEW_FILES or not is_cut_up
        # Among many documents, one called test.txt is no split.
        own_names = NamedSplits(names, True)
        are_splits = all(map(own_names.of, names)) or (is_cut_up and own_names.are_paired)
        if has_many and not are_splits:
            splits = dict(zip(files, map(NamedSplits(names).of, names), strict=True))
        if is_cut_up:
            return self._cut_up(files, splits, own)

        def read(name: str) -> Item:
            text = plain.whole(files[name], self.texts, self.dataset.limits.member_bytes)
            return by_content({"text": text}, splits[name], plain_name(name))

        return self.map(lambda name: or_rejected(name, partial(read, name)), own)

    def _cut_up(
        self, files: dict[str, Path], splits: dict[str, str | None], own: list[str]
    ) -> Iterator[Item | Rejected]:
        """A file's parts stay in one split. Of a few files, each unbroken run of parts does."""
        unit, files_in = self.dataset.sample_per, Counter(splits.values())
        parts_of = partial(plain.parts, self.texts, unit, self.dataset.limits.longest_line)
        for name in own:
            # A bad file shows here, before any of it is a sample.
            found = or_rejected(name, partial(plain.count_and_digest, parts_of(files[name])))
            if isinstance(found, Rejected):
                yield found
                continue
            (count, digest), others = found, files_in[splits[name]]
            runs = 1 if others >= _FEW_FILES else -(-_RUNS // others)
            identities = [hashlib.sha256(digest + bytes([run])).hexdigest() for run in range(runs)]
            for place, text in enumerate(parts_of(files[name])):
                item = by_content({"text": text}, splits[name], plain_name(name))
                yield replace(item, identity=identities[place * runs // count])
