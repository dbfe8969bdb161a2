"""The base class and field types that every part of the schema shares."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from everyrank.utils.addresses import is_address, without_secrets


class Settings(BaseModel):
    """A block of the study file. Unknown keys are refused; docstrings become the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


def _not_a_switch(value: Any) -> Any:
    # Python takes True for 1, which would let `epochs: true` pass.
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def not_an_address(value: Any) -> Any:
    if isinstance(value, str) and is_address(value):
        shown = without_secrets(value)
        raise ValueError(f"takes a path, not the address {shown}. Mount it, or use a local copy")
    return value


def expand_path(text: str | Path) -> Path:
    # Path.expanduser would raise on a file such as ~draft, which names no user.
    return Path(os.path.expanduser(text))  # noqa: PTH111


_Number = BeforeValidator(_not_a_switch)
Count = Annotated[int, Field(ge=1), _Number]
Whole = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]
Probability = Annotated[float, Field(ge=0, lt=1), _Number]
UserPath = Annotated[Path, BeforeValidator(not_an_address), AfterValidator(expand_path)]
PathOrName = Annotated[str, BeforeValidator(not_an_address)]
Patterns = Annotated[
    tuple[str, ...], BeforeValidator(_as_list, json_schema_input_type=tuple[str, ...] | str)
]


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` laid over it, block by block."""
    result = dict(base)
    for key, value in changes.items():
        both_blocks = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_blocks else value
    return result


def flattened(block: dict[str, Any]) -> dict[str, Any]:
    """Turn nested blocks into keys such as `optimizer.lr`. An empty block leaves no key."""
    flat: dict[str, Any] = {}
    for key, value in block.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": found for inner, found in flattened(value).items()}
        else:
            flat[str(key)] = value
    return flat
