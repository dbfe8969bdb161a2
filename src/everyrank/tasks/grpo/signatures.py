"""Which arguments a user's reward function takes. `check` asks this without running the file."""

import ast
from collections.abc import Collection
from inspect import Parameter, Signature
from itertools import takewhile
from typing import NamedTuple

from everyrank.utils.errors import StudyError

_IN_ORDER = ("question", "completion", "answer")
_OF_A_BATCH = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Arguments(NamedTuple):
    """The names of the values that a function is called with."""

    is_batched: bool
    positional: tuple[str, ...]
    keywords: tuple[str, ...]


def signature_in_source(definition: ast.stmt) -> Signature | None:
    """Return None if only running the file can tell, as for a decorated or imported function."""
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    if definition.decorator_list:
        return None
    given = definition.args
    positional = [*given.posonlyargs, *given.args]
    required = len(positional) - len(given.defaults)

    def parameter(name: str, kind: int, is_required: bool = True) -> Parameter:
        return Parameter(name, kind, default=Parameter.empty if is_required else None)  # type: ignore[arg-type]

    found = [
        parameter(a.arg, _POSITIONAL[a not in given.posonlyargs], n < required)
        for n, a in enumerate(positional)
    ]
    found += [parameter(given.vararg.arg, Parameter.VAR_POSITIONAL)] if given.vararg else []
    found += [
        parameter(a.arg, Parameter.KEYWORD_ONLY, default is None)
        for a, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    found += [parameter(given.kwarg.arg, Parameter.VAR_KEYWORD)] if given.kwarg else []
    return Signature(found)


def _positional(signature: Signature, kept: Collection[str]) -> tuple[str, ...]:
    """Three parameters get the question, completion and answer, unless their names differ."""
    parameters, named = signature.parameters.values(), (*_IN_ORDER, *kept)

    def is_no_option(p: Parameter) -> bool:
        has_no_value = p.default is Parameter.empty or p.default is None
        return p.name in named or has_no_value or (isinstance(p.default, str) and not p.default)

    names = [p.name for p in takewhile(is_no_option, parameters) if p.kind in _POSITIONAL][:3]
    takes_any_number = any(p.kind == Parameter.VAR_POSITIONAL for p in parameters)
    is_moved = any(name in named and name != _IN_ORDER[n] for n, name in enumerate(names))
    is_by_name = set(names) & set(kept) or ("completion" in names and is_moved)
    if (len(names) == 3 or takes_any_number) and not is_by_name:
        return _IN_ORDER
    found = [name if name in named else _IN_ORDER[n] for n, name in enumerate(names)]
    # `f(completion, tests)` lacks the field `tests`, and is not to get the completion twice.
    return tuple(found) if len(set(found)) == len(found) else ()


def arguments_of(reference: str, signature: Signature, kept: Collection[str]) -> Arguments:
    """`kept` has the names under the dataset's `keep`."""
    parameters = signature.parameters
    takes_all = any(p.kind == Parameter.VAR_KEYWORD for p in parameters.values())
    is_in_order = [*parameters][:1] == ["question"] and not takes_all
    is_batched = bool(parameters.keys() & set(_OF_A_BATCH[:3])) and not is_in_order
    positional = () if is_batched else _positional(signature, kept)
    own = _OF_A_BATCH if is_batched else _IN_ORDER
    offered = dict.fromkeys((*own, "question", "answer", *kept))
    filled = [p.name for p in parameters.values() if p.kind in _POSITIONAL][: len(positional)]
    keywords = tuple(
        name
        for name in offered
        if name not in (*positional, *filled) and (takes_all or name in parameters)
    )
    missing = [
        p.name
        for p in parameters.values()
        if p.default is Parameter.empty and p.kind not in _VARIADIC
        if p.name not in (*filled, *keywords)
    ]
    if missing:
        raise StudyError(
            f"the reward {reference} needs {', '.join(missing)}, and can get only "
            f"{', '.join(offered)}. For a field of the records, give the dataset  "
            f"keep: [{', '.join([*kept, *missing])}]"
        )
    if not is_batched and "completion" not in (*positional, *keywords):
        raise StudyError(
            f"the reward {reference} does not take the completion. Give it the parameters "
            "(question, completion, answer), or TRL's (prompts, completions, **columns)"
        )
    return Arguments(is_batched, positional, keywords)
