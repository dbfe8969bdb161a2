"""Tensors in safetensors files, whole or in the pieces that ranks held of them."""

import json
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from everyrank.core.tensors import from_local, to_local
from everyrank.strategies.dtensor import box

_PAGE = mmap.PAGESIZE


def save_pieces(distributed: Mapping[str, Tensor], path: Path) -> None:
    """Write this rank's pieces. The file's metadata says where each lies in its whole."""
    places = {
        name: json.dumps({"shape": tensor.shape, "start": [span.start for span in box(tensor)]})
        for name, tensor in distributed.items()
    }
    pieces = {n: to_local(t).detach().to("cpu", copy=True) for n, t in distributed.items()}
    save_file(pieces, path, metadata=places)


class _Piece(NamedTuple):
    file: Any
    key: str
    spans: list[range]


class StoredTensors(Mapping[str, Tensor]):
    """Those of some files whose names start with a prefix. Each is read when it is asked for."""

    def __init__(self, paths: Iterable[Path], prefix: str = "") -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: dict[str, list[_Piece]] = defaultdict(list)
        for path in paths:
            file = safe_open(path, framework="pt")
            places, keys = file.metadata() or {}, file.keys()
            for key in (key for key in keys if key.startswith(prefix)):
                sizes = file.get_slice(key).get_shape()
                whole = {"shape": sizes, "start": [0] * len(sizes)}
                place = json.loads(places[key]) if key in places else whole
                spans = [range(at, at + n) for at, n in zip(place["start"], sizes, strict=True)]
                self.shapes[key.removeprefix(prefix)] = tuple(place["shape"])
                self._pieces[key.removeprefix(prefix)].append(_Piece(file, key, spans))

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, [range(size) for size in self.shapes[name]])

    def cut_like(self, name: str, like: Tensor) -> Tensor:
        """Read only this rank's part of a tensor, onto the device of `like`."""
        return from_local(self._read(name, box(like)).to(like.device), like)

    def _read(self, name: str, wanted: list[range]) -> Tensor:
        pieces = self._pieces[name]
        dtype = pieces[0].file.get_tensor(pieces[0].key).dtype
        result = torch.empty([len(span) for span in wanted], dtype=dtype)
        for file, key, spans in pieces:
            both = [
                range(max(one.start, other.start), min(one.stop, other.stop))
                for one, other in zip(spans, wanted, strict=True)
            ]
            if all(both):
                result[_within(both, wanted)] = file.get_tensor(key)[_within(both, spans)]
        return result


def _within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(span.start - whole.start, span.stop - whole.start) for span, whole in pairs)


def spilled(named: Iterable[tuple[str, Tensor]], path: Path) -> dict[str, Tensor]:
    """Write tensors to a file one by one, and return them mapped from it, so none needs memory."""
    places = {}
    with path.open("w+b") as file:
        for name, tensor in named:
            places[name] = (file.tell(), tensor.dtype, tensor.shape)
            content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            file.write(content.data)
            file.write(bytes(_PAGE - len(content) % _PAGE))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return {
        name: torch.frombuffer(mapped, dtype=dtype, count=shape.numel(), offset=at).view(shape)
        if shape.numel()
        else torch.empty(shape, dtype=dtype)
        for name, (at, dtype, shape) in places.items()
    }
