"""The study file's keys as Markdown and as a JSON Schema, both made from the schema itself."""

import json
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from everyrank.data.sources.registry import CUSTOM_DATASET, KINDS, kind_named
from everyrank.data.sources.settings import DatasetKind
from everyrank.study.schema import TopLevel
from everyrank.tasks.custom import CustomTask
from everyrank.tasks.registry import TASKS, task_named
from everyrank.tasks.settings import Experiment
from everyrank.utils.user_code import load_reference

_OWN_KIND = "file.py:ClassName"


def _kinds() -> dict[str, Any]:
    return {name: kind_named(name) for name in KINDS} | {_OWN_KIND: load_reference(CUSTOM_DATASET)}


def _tasks() -> dict[str, Any]:
    return {name: task_named(name) for name in TASKS}


def json_schema() -> str:
    blocks: list[type[BaseModel]] = [*_kinds().values(), *_tasks().values(), CustomTask]
    definitions = models_json_schema([(block, "validation") for block in blocks])[1]["$defs"]
    schema = TopLevel.model_json_schema()
    for key, named in (("kind", _kinds()), ("task", _tasks())):
        for name, block in named.items():
            rule = {"pattern": r"\.py:"} if name == _OWN_KIND else {"const": name}
            definitions[block.__name__]["properties"][key] |= rule
    definitions["CustomTask"]["properties"]["task"]["pattern"] = r"\.py:"
    for definition in definitions.values():
        for field in definition["properties"].values():
            field.pop("default", None)  # They differ by task and preset; the Markdown has them.
            field.pop("title", None)
    for section, choices in (
        ("datasets", blocks[: len(_kinds())]),
        ("experiments", blocks[len(_kinds()) :]),
    ):
        any_of = [{"$ref": f"#/$defs/{block.__name__}"} for block in choices]
        schema["properties"][section] = {
            "type": "object",
            "additionalProperties": {"anyOf": any_of},
        }
    return json.dumps(schema | {"$defs": definitions}, indent=1) + "\n"


def _rows(block: BaseModel, only: Any = None, prefix: str = "") -> list[str]:
    rows, values = [], block.model_dump(mode="json")
    for key, field in type(block).model_fields.items():
        if only is not None and key not in only:
            continue
        if isinstance(inner := getattr(block, key, None), BaseModel):
            rows += _rows(inner, prefix=f"{prefix}{key}.")
            continue
        value = values.get(key)
        default = "" if value is None else f"`{json.dumps(value).strip(chr(34))}`"
        default = "required" if field.is_required() else default
        rows.append(f"| `{prefix}{key}` | {default} | {field.description} |")
        for kind in get_args(field.annotation):  # A block that is optional, or one of a list.
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                rows += _rows(kind.model_construct(), prefix=f"{prefix}{key}.")
    return rows


def _table(title: str, rows: list[str], before: str = "") -> str:
    return "\n".join(
        [f"## {title}\n\n{before}| Key | Default | Meaning |", "| --- " * 3 + "|", *rows]
    )


def markdown() -> str:
    dataset, experiment = {"kind": "", "source": "-"}, {"task": "", "dataset": ""}
    sections = [
        "# The study file\n\n"
        "`everyrank schema --markdown` writes this page from the schema. For completion in an "
        "editor,\npoint it at `config/study.schema.json`, which `everyrank schema` writes. "
        "Relative paths start\nat the working directory. A dotted key is nested: "
        "`optimizer.lr` is `optimizer: {lr: ...}`.",
        _table("Top level", _rows(TopLevel(datasets={}))),
        _table("Every dataset", _rows(DatasetKind.model_validate(dataset))),
    ]
    for kind, block in _kinds().items():
        own = block.model_fields.keys() - DatasetKind.model_fields.keys()
        sections.append(_table(f"`kind: {kind}`", _rows(block.model_validate(dataset), own)))
    sections.append(_table("Every experiment", _rows(Experiment.model_validate(experiment))))
    for name, task in _tasks().items():
        changed = json.dumps(task.task_defaults).replace('"', "")
        rows = _rows(task.model_validate(experiment), {"model"})
        sections.append(_table(f"`task: {name}`", rows, f"Its own defaults: `{changed}`\n\n"))
    return "\n\n".join(sections) + "\n"
