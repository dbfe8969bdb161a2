"""A user's task that misbehaves on request."""

import os
import resource
import signal
import time
from pathlib import Path

import torch
from torch import nn

from everyrank import Task


class Faulty(Task):
    """`FAULT=<what>,<rank>,<call>` or `model: {fault: ...}` plants it in that call of `loss`."""

    calls, trained = 0, None

    def build_model(self):
        return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))

    def loss(self, model, batch):
        self.trained = self.trained or (model if torch.is_grad_enabled() else None)
        self.calls += model is self.trained  # The parity check calls this too, with its own model.
        loss = nn.functional.cross_entropy(
            model(batch["features"]), batch["label"], reduction="sum"
        )
        what, rank, call = os.environ.get("FAULT", self.settings.model.get("fault", ",,")).split(
            ","
        )
        if model is not self.trained or (rank, call) != (os.environ.get("RANK"), str(self.calls)):
            return loss
        if what == "raise":
            raise ValueError("the model's own complaint")
        if what == "hang":
            Path("hanging").touch()
            time.sleep(600)
        if what == "slow":
            Path("hanging").touch()
            time.sleep(5)
        if what == "full":
            time.sleep(2)  # The last checkpoint may still be on its way to the disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        if what == "freeze" and not Path("frozen").exists():
            Path("frozen").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        if what.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, what))
        return loss * 2 if what == "double" else loss
