"""Scripts as users write them with `Steps`. Run by itself, it stores each one's outcome."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from everyrank import EveryrankError, Steps, weights_hash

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


SCRIPTS = {
    "plain": train,
    "workers": lambda: train(workers=2),
    "resumed": resumed,
    "other_seed": lambda: train(seed=1),
}
MISUSES = {
    "seed_by_rank": lambda: train(seed=RANK),
    "update_by_rank": lambda: train(after_update=lambda model: model[0].bias.data.add_(RANK)),
    "ddp": lambda: in_ddp(lambda wrapped: wrapped),
    "module_of_ddp": lambda: in_ddp(lambda wrapped: wrapped.module),
}

if __name__ == "__main__":
    outcomes = {}
    for name, script in (SCRIPTS | MISUSES if "RANK" in os.environ else SCRIPTS).items():
        try:
            outcomes[name] = script()
        except EveryrankError as error:
            outcomes[name] = str(error)
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(outcomes))
