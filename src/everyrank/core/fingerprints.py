"""Cheap checksums of a step's inputs, gradient and weights, the same on any number of ranks."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyrank.core.tensors import as_real

_WORDS = {1: torch.int8, 2: torch.int16}
_ENTRIES_AT_ONCE = 1 << 26


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tensors, arrays, numbers and texts in a nest. Other objects are left out."""
    if isinstance(value, Mapping | list | tuple):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(entry, f"{path}[{key!r}]")
    elif is_dataclass(value) and not isinstance(value, type):
        yield from leaves({field.name: getattr(value, field.name) for field in fields(value)}, path)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from leaves(value.tolist(), path)
    elif isinstance(value, Tensor | np.ndarray | np.generic | str | bytes | int | float):
        yield path, value


def _bytes_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        dense = leaf.detach().to_dense().cpu().resolve_conj()
        return dense.contiguous().view(-1).view(torch.uint8).numpy() if dense.numel() else b""
    return leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()


def content_crc(value: Any, from_device: bool = False) -> int:
    """Tensors on a GPU count only by their shapes, unless it is worth a wait `from_device`."""
    crc = 0
    for _, leaf in leaves(value):
        if isinstance(leaf, Tensor) and leaf.is_nested:
            crc = zlib.crc32(b"%d" % content_crc(leaf.unbind(), from_device), crc)
            continue
        if isinstance(leaf, Tensor | np.ndarray):
            crc = zlib.crc32(repr(tuple(leaf.shape)).encode(), crc)
        if from_device or getattr(leaf, "is_cpu", True):
            crc = zlib.crc32(_bytes_of(leaf), crc)
    return crc


def _words(tensor: Tensor) -> Tensor:
    flat = as_real(tensor.detach().to_dense()).contiguous().view(-1)
    return flat.view(_WORDS.get(flat.element_size(), torch.int32))


def bit_sum(tensors: Iterable[Tensor]) -> list[int | Tensor]:
    """Add up the entries' bit patterns. Only the sum of the returned terms modulo 2^32 counts.

    Any one changed entry changes it, and how the tensors are cut among ranks does not. Terms from
    a GPU stay there, so that nothing waits for them.
    """
    on_host, terms = 0, list[int | Tensor]()
    pending: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    entries = 0

    def flush() -> None:
        terms.extend(torch.cat(words).sum() for words in pending.values())
        pending.clear()

    for words in (_words(tensor) for tensor in tensors if tensor.numel()):
        if words.is_cpu:
            on_host += int(np.add.reduce(words.numpy(), dtype=np.int32))
            continue
        pending[words.dtype].append(words)
        if (entries := entries + len(words)) > _ENTRIES_AT_ONCE:
            flush()
            entries = 0
    flush()
    return [on_host, *terms]


def as_integers(sums: list[list[int | Tensor]]) -> list[int]:
    """Finish several `bit_sum`s, with one wait for the device."""
    tensors = [term for terms in sums for term in terms if isinstance(term, Tensor)]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    totals = (sum(next(read) if isinstance(t, Tensor) else t for t in terms) for terms in sums)
    return [total % 2**32 for total in totals]


def fingerprint(inputs: int, gradient: int, weights: int) -> str:
    return "-".join(f"{part % 2**32:08x}" for part in (inputs, gradient, weights))
