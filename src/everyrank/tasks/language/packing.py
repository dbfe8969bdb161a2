"""Tokens to rows and batches, and the loss of predicting the next one."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from everyrank.core.rows import Packed, Positions, Rows, Shuffled

NO_TARGET = -100
Batch = dict[str, Any]


class Segment(NamedTuple):
    """Tokens that may attend to each other."""

    inputs: np.ndarray
    targets: np.ndarray
    """The token after each input, or `NO_TARGET`. At a sample's end there is one fewer."""


def packed_rows(order: Positions, lengths: Positions, width: int, seed: int | None) -> Rows:
    """With a seed, the rows are shuffled, and anew for each order of the samples."""
    rows = Packed(order, lengths, width)
    return rows if seed is None else shuffled(rows, order, seed)


def shuffled(rows: Rows, order: Positions, seed: int) -> Rows:
    return Shuffled(rows, "rows", seed, hashlib.sha256(order.astype("<i8").tobytes()).hexdigest())


def pack(rows: list[list[Segment]], width: int) -> Batch:
    """Positions restart with each segment. Padding continues a row's last one, and has no target.

    What the host needs to know stays in plain numbers, so that it never waits for the device.
    """
    shape = (len(rows), width)
    inputs, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    targets = np.full(shape, NO_TARGET)
    for number, row in enumerate(rows):
        at = 0
        for segment in row:
            inputs[number, at : at + len(segment.inputs)] = segment.inputs
            targets[number, at : at + len(segment.targets)] = segment.targets
            positions[number, at:] = np.arange(width - at)
            at += len(segment.inputs)
    bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    named = {"inputs": inputs, "positions": positions, "targets": targets, "bounds": bounds}
    return {name: torch.from_numpy(values) for name, values in named.items()} | {
        "lengths": np.diff(bounds).tolist(),
        "count": int((targets != NO_TARGET).sum()),
    }


def scored_targets(batch: Batch) -> Tensor:
    return batch["targets"][batch["targets"] != NO_TARGET]


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=NO_TARGET, reduction="sum"
    )


def with_perplexity(results: dict[str, Any]) -> dict[str, Any]:
    return results | {"perplexity": math.exp(min(results["loss"], 700))}
