"""Collects everything that is wrong with a study, so that one message can list it all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from everyrank.utils.addresses import without_secrets_in_addresses
from everyrank.utils.errors import DataError, StudyError, bullets, suggest

KeyPath = tuple[str, ...]
Model = TypeVar("Model", bound=BaseModel)


def _follow(schema: type[BaseModel], location: Iterable[str | int]) -> tuple[KeyPath, list[str]]:
    """Return the keys in pydantic's error location, and those valid beside the last of them."""
    keys: list[str] = []
    siblings: list[str] = []
    block: Any = schema
    for part in location:
        if not (isinstance(block, type) and issubclass(block, BaseModel)):
            break
        keys.append(str(part))
        siblings = list(block.model_fields)
        field = block.model_fields.get(str(part))
        block = field.annotation if field else None
    return tuple(keys), siblings


class Problems:
    def __init__(self, origin: str, lines: dict[KeyPath, str]) -> None:
        self._origin, self._lines = origin, lines
        self._found: dict[KeyPath, str] = {}
        self._variant: str | None = None

    @contextmanager
    def in_variant(self, name: str | None) -> Iterator[None]:
        """Within the block, look for an experiment's keys in this variant first."""
        self._variant = name
        try:
            yield
        finally:
            self._variant = None

    def _as_the_variant_has_it(self, keys: KeyPath) -> KeyPath | None:
        block, rest = (*keys[:2], "variants", str(self._variant)), keys[2:]
        spellings = ((*block, *rest), (*block, ".".join(rest)), (*block, "sweep", ".".join(rest)))
        return next((at for at in spellings if rest and at in self._lines), None)

    def add(self, keys: KeyPath, message: str) -> None:
        if self._variant is not None:
            if written := self._as_the_variant_has_it(keys):
                keys = written
            elif len(keys) == 2:  # A clash between settings, which has no key of its own.
                message += f" (in the variant '{self._variant}')"
        swept = (*keys[:2], "sweep", ".".join(keys[2:]))
        candidates = [swept, *(keys[:length] for length in range(len(keys), 0, -1))]
        place = next((self._lines[at] for at in candidates if at in self._lines), self._origin)
        line = f"{place}: {'.'.join(keys)}: {message}"
        self._found.setdefault(keys, without_secrets_in_addresses(line))

    def validate(self, schema: type[Model], given: Any, at: KeyPath) -> Model | None:
        try:
            return schema.model_validate(given)
        except ValidationError as error:
            for fault in error.errors():
                keys, siblings = _follow(schema, fault["loc"])
                of_the_model = _follow(schema, ("model", *keys))[1]
                if (
                    fault["type"] == "extra_forbidden"
                    and keys[1:] == ()
                    and keys[0] in of_the_model
                ):
                    self.add((*at, *keys), f"belongs under model, as in model: {{{keys[0]}: ...}}")
                self.add((*at, *keys), _explain(fault, siblings))
            return None

    @contextmanager
    def noting(self, keys: KeyPath) -> Iterator[None]:
        """Turn an error that the block raises into a problem of these keys."""
        try:
            yield
        except (StudyError, DataError) as error:
            self.add(keys, str(error))

    def raise_any(self) -> None:
        if self._found:
            raise StudyError(f"the study cannot run:{bullets(self._found.values())}")


def _explain(fault: Any, siblings: list[str]) -> str:
    match fault["type"]:
        case "extra_forbidden":
            return f"unknown key; {suggest(fault['loc'][-1], siblings)}"
        case "missing":
            return "is required; add it"
        case "value_error":
            return str(fault["ctx"]["error"])
        case _ if fault["input"] is None:
            return "has no value; give it one, or remove the key"
        case "model_type" | "dict_type":
            return f"should hold keys and values, not {fault['input']!r}"
        case "tuple_type" | "list_type":
            return f"should be a list in [brackets], not {fault['input']!r}"
    return f"{fault['msg'].removeprefix('Input ')}; found {fault['input']!r}"
