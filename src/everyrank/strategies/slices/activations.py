"""The activations between a column-wise and a row-wise layer, kept apart slice by slice.

A kernel rounds by its tensor's shape: an activation function treats the last entries differently,
and attention cuts its work by the number of heads. So whatever the model does between the two
layers is done once for each slice, on the tensor that a rank would have if it held only that one.
"""

import operator
import re
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from everyrank.core.order import derive_seed
from everyrank.strategies.slices.collectives import CopyToSlices, Slicing
from everyrank.utils.errors import TrainingError

_MAY_DRAW = re.compile(
    r"dropout|attention|apply|rand|bernoulli|normal_?$|uniform_|rrelu|gumbel|poisson|nomial"
    r"|exponential_|cauchy_|geometric_"
)
_READS_VALUES = ("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__bool__")
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__(setitem|i(add|sub|mul|truediv))__")


class Sliced:
    """Stands in for a tensor. Its `shape` is that of one slice."""

    def __init__(self, parts: Sequence[Tensor], slicing: Slicing) -> None:
        self.parts, self.slicing = parts, slicing

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return on_each_slice(function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(self.parts[0], name)):
            return partial(on_each_slice, getattr(Tensor, name), self)
        return on_each_slice(operator.attrgetter(name), self)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: on_each_slice(getattr(Tensor, name), *operands)


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _form in (_name, f"r{_name}"):
        setattr(Sliced, f"__{_form}__", _operator(f"__{_form}__"))
for _name in (
    *("neg", "abs", "invert", "and", "or", "bool", "len", "getitem", "setitem"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
):
    setattr(Sliced, f"__{_name}__", _operator(f"__{_name}__"))


def _slicing_in(values: Any) -> Slicing | None:
    for value in values:
        if isinstance(value, Sliced):
            return value.slicing
        if type(value) in (list, tuple) and (found := _slicing_in(value)):
            return found
    return None


def for_each_slice(value: Any, slicing: Slicing) -> Sequence[Any]:
    """A whole tensor that needs a gradient, such as a norm's weight, gets the slices' sum."""
    if isinstance(value, Sliced):
        return value.parts
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        return CopyToSlices.apply(slicing, value)
    if type(value) in (list, tuple) and any(isinstance(entry, Sliced) for entry in value):
        columns = (for_each_slice(entry, slicing) for entry in value)
        return [type(value)(row) for row in zip(*columns, strict=True)]
    return [value] * len(slicing.local)


def _joined(results: Sequence[Any], slicing: Slicing) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        return Sliced(results, slicing)
    if isinstance(first, tuple | list) and not isinstance(first, torch.Size):
        return type(first)([_joined(column, slicing) for column in zip(*results, strict=True)])
    return first


def _with_own_seeds(calls: list[Callable[[], Any]], slicing: Slicing) -> list[Any]:
    """Each slice draws from a seed of its own, and all ranks' generators then move on alike."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    before = [generator.get_state() for generator in generators]
    base, results, has_drawn = zlib.crc32(before[0].numpy().data), [], False
    for number, call in zip(slicing.local, calls, strict=True):
        seeded = [g.manual_seed(derive_seed(base, number)).get_state() for g in generators]
        results.append(call())
        has_drawn |= not all(map(torch.equal, seeded, (g.get_state() for g in generators)))
    for generator, state in zip(generators, before, strict=True):
        generator.set_state(state)
    if has_drawn:
        slicing.has_drawn = True
        torch.rand((), device="cpu")
    return results


def on_each_slice(function: Any, *args: Any, **kwargs: Any) -> Any:
    slicing, name = _slicing_in((*args, *kwargs.values())), getattr(function, "__name__", "")
    assert slicing
    if args and isinstance(args[0], Tensor) and _IN_PLACE.fullmatch(name):
        raise TrainingError(
            f"tensor_slices: the model writes a split layer's output into a whole tensor, with "
            f"{name}. End the split with a RowwiseParallel layer before that."
        )
    if name in _READS_VALUES:
        raise TrainingError(
            f"tensor_slices: the model reads a split layer's output with {name}, and each rank "
            "would get another value. End the split with a RowwiseParallel layer before that."
        )
    columns = [for_each_slice(value, slicing) for value in (*args, *kwargs.values())]
    calls: list[Callable[[], Any]] = [
        partial(function, *row[: len(args)], **dict(zip(kwargs, row[len(args) :], strict=True)))
        for row in zip(*columns, strict=True)
    ]
    if _MAY_DRAW.search(name):
        return _joined(_with_own_seeds(calls, slicing), slicing)
    return _joined([call() for call in calls], slicing)


@cache
def patch_autograd_functions() -> None:
    """`Function.apply` knows no `__torch_function__`, and would lose the slices' gradients."""
    plain = vars(torch.autograd.Function)["apply"]

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        if _slicing_in(args):
            return on_each_slice(plain.__get__(None, kind), *args, **kwargs)
        return plain.__get__(None, kind)(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)
