"""Scripts as users write them with `Steps`. Run by itself, it stores each one's outcome."""

import json
import os
import random
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from everyrank import EveryrankError, Steps, weights_hash
from everyrank.core import GradientSum as Sum
from everyrank.core import buckets

RANK = int(os.environ.get("RANK", 0))
SIZES = {"global_batch": 16, "micro_batch": 4, "epochs": 2}


class Noisy:
    """38 samples make two steps of four micro-batches, and a short one of two."""

    def __len__(self):
        return 38

    def __getitem__(self, index):
        noise = torch.randn(5) * random.random() + np.random.rand()
        return noise + index % 3, index % 3


def new_model():
    torch.manual_seed(RANK)  # Steps has to start every rank from the first one's weights.
    return nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Linear(9, 3))


def train(model=None, optimizer=None, after_update=lambda model: None, **options):
    model = model or new_model()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.05, fused=True)
    steps, log = Steps(model, Noisy(), **SIZES | options, count=lambda b: b[1].sum()), []
    for step in steps:
        for features, labels in step:
            loss = cross_entropy(model(features), labels, reduction="sum")
            (loss / step.rows).backward()
            step.add(loss=loss, labels=labels.sum())
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        after_update(model)
        log.append({"rows": step.rows, "count": step.count, **step.sums})
    return {"weights": weights_hash(model), "log": log, "ledger": steps.ledger}


def as_float64(samples):
    features, labels = torch.utils.data.default_collate(samples)
    return features.double(), labels


def resumed():
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
    first = train(model, optimizer, epochs=None, steps=2)
    rest = train(model, optimizer, start=2)
    return rest | {"log": first["log"] + rest["log"]}


def in_ddp(hand_over):
    wrapped = nn.parallel.DistributedDataParallel(new_model())
    for step in Steps(hand_over(wrapped), Noisy(), **SIZES):
        for features, _ in step:
            wrapped(features)


def alternating():
    """As a GAN does, it trains one layer in odd steps and the other in even ones."""
    model, log = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in Steps(model, Noisy(), **SIZES):
        model[0].requires_grad_(step.number % 2 == 0)
        model[3].requires_grad_(step.number % 2 == 1)
        for features, labels in step:
            loss = cross_entropy(model(features), labels, reduction="sum")
            (loss / step.rows).backward()
            step.add(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        log.append(step.sums["loss"])
    return {"weights": weights_hash(model), "log": log}


def scaled():
    """With two micro-batches a step, the third rank is idle."""
    model, scaler = new_model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in Steps(model, Noisy(), global_batch=8, micro_batch=4, steps=3):
        for features, labels in step:
            scaler.scale(cross_entropy(model(features), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights_hash(model)


def overlapped(late=lambda model, features: None):
    """Several buckets, and from step 3 a `late` change of gradients that may have been sent."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with patch.object(buckets, "_SMALLEST", 1):
        for step in Steps(model, Noisy(), **SIZES):
            for features, labels in step:
                cross_entropy(model(features), labels).backward()
                if step.number >= 3:
                    late(model, features)
            optimizer.step()
            optimizer.zero_grad()
    return weights_hash(model)


LATE_CHANGES = {
    "overlap": overlapped,
    "second_backward": lambda: overlapped(lambda model, x: model(x).square().mean().backward()),
    "clipped_inside": lambda: overlapped(lambda model, _: model[3].weight.grad.data.mul_(0.5)),
}


def counted():
    with (
        patch.object(Sum, "send_a_copy", autospec=True, side_effect=Sum.send_a_copy) as sent,
        patch.object(
            Sum, "replace_changed", autospec=True, side_effect=Sum.replace_changed
        ) as back,
    ):
        for script in LATE_CHANGES.values():
            script()
    return {"sent_early": sent.called, "taken_back": back.call_count}


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        starts = {"seen": 0, "largest": -1.0, "smallest": 99.0, "constant": 2**53 + 1}
        for name, value in starts.items():
            self.register_buffer(name, torch.tensor(value))

    def forward(self, rows):
        self.seen += len(rows)
        self.largest, self.smallest = self.largest.max(rows.max()), self.smallest.min(rows.min())
        return super().forward(rows)


def counting_buffers(reductions):
    model, sizes = Counting(), {"global_batch": 16, "micro_batch": 4, "steps": 1}
    for step in Steps(model, torch.arange(16.0)[:, None], buffer_reductions=reductions, **sizes):
        for rows in step:
            model(rows)
    return {name: buffer.item() for name, buffer in model.named_buffers()}


def leave_gloo_freeing_a_tensor():
    """As on a busy machine, gloo's thread wants the GIL just after the script's last line."""
    is_freeing = threading.Event()

    def free_slowly():
        if threading.current_thread() is not threading.main_thread():
            until = time.monotonic() + 0.15
            is_freeing.set()
            while time.monotonic() < until:
                time.sleep(0.001)

    time.sleep(0.2 * RANK)  # The first rank's collective cannot end before it has let go.
    values = torch.ones(1)
    weakref.finalize(values, free_slowly)
    torch.distributed.all_reduce(values, async_op=True)
    del values
    is_freeing.wait(1)


SCRIPTS = LATE_CHANGES | {
    "alternating": alternating,
    "scaled": scaled,
    "float64": lambda: train(new_model().double(), collate=as_float64),
    "buffers": lambda: counting_buffers({"seen": "sum", "largest": "max", "small*": "min"}),
    "plain": train,
    "workers": lambda: train(workers=2),
    "resumed": resumed,
    "other_seed": lambda: train(seed=1),
}
ONLY_ON_RANKS = {
    "counted": counted,
    "seed_by_rank": lambda: train(seed=RANK),
    "update_by_rank": lambda: train(after_update=lambda model: model[0].bias.data.add_(RANK)),
    "ddp": lambda: in_ddp(lambda wrapped: wrapped),
    "module_of_ddp": lambda: in_ddp(lambda wrapped: wrapped.module),
}

if __name__ == "__main__":
    outcomes = {}
    for name, script in (SCRIPTS | ONLY_ON_RANKS if "RANK" in os.environ else SCRIPTS).items():
        try:
            outcomes[name] = script()
        except EveryrankError as error:
            outcomes[name] = str(error)
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(outcomes))
    if "RANK" in os.environ:
        leave_gloo_freeing_a_tensor()
