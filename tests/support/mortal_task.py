"""A task whose ranks die or go wrong as `FAULTS` says: each is `what,rank,where,step`."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from everyrank import RolloutTask, Task


class Mortal(Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))

    def build_optimizer(self, groups):
        optimizer = torch.optim.AdamW(groups)
        optimizer.register_step_post_hook(lambda *_: self._faults("update") and None)
        return optimizer

    def loss(self, model, batch):
        logits = model(batch["features"])
        factor = self._faults(self.phase or "loss") if torch.is_grad_enabled() else 1
        return factor * nn.functional.cross_entropy(logits, batch["label"], reduction="sum")

    def evaluate(self, model, batch):
        self._faults("evaluate")
        return super().evaluate(model, batch)

    def _faults(self, place):
        factor = 1
        for fault in os.environ.get("FAULTS", "").split():
            what, rank, where, step = fault.split(",")
            if (rank, where) != (os.environ["RANK"], place) or self.step < int(step):
                continue
            factor *= 1.001 if what == "off" else 1
            if what == "slow":
                time.sleep(0.06)
            elif what == "copied":
                _wait_for_the_copy_of(int(step) - 1)
            elif what == "held":
                self._wait_for_a_ticket()
            elif what == "cut_off":
                raise torch.distributed.DistNetworkError("no route to the leader")
            elif what == "always":
                os.kill(os.getpid(), signal.SIGKILL)
            elif what != "off" and not Path(fault).exists():
                Path(fault).touch()
                _once(what)
        return factor

    let_through = 0

    def _wait_for_a_ticket(self):
        """The first call is the trial that joiners are compared with."""
        if self.settings.elastic and self.let_through < self.step and _has_begun():
            Path("wants").write_text(str(self.step))
            while Path("held").exists() and not Path("ticket").exists():
                time.sleep(0.02)
            Path("ticket").unlink(missing_ok=True)
            self.let_through = self.step


def _has_begun():
    return any(Path().glob("results/runs/e/default/.elastic/admission.json"))


def _wait_for_the_copy_of(step):
    """An upload that falls behind is skipped, and one under way is lost with its rank."""
    copy = f"copies/e/default/step-{step:08}-*/checkpoint.json"
    while not (Path(f"copied-{step}").exists() or any(Path().glob(copy))):
        time.sleep(0.02)
    Path(f"copied-{step}").touch()


def _once(what):
    if what == "raise":
        raise ValueError("the model's own complaint")
    if what == "hang":
        time.sleep(600)
    if what == "edit":
        Path(__file__).write_text(Path(__file__).read_text() + "\nEDITED = 1\n")
    if what == "kill":
        time.sleep(0.5)  # For the others to get as far as they can.
        os.kill(os.getpid(), signal.SIGKILL)


class MortalInPhases(Mortal):
    phases = {"first": ["0.*", "1.*"], "second": ["1.*", "3.*"]}


class SamplesInPhases(MortalInPhases, RolloutTask):
    def roll_out(self, model, batch, step):
        return batch | {"features": batch["features"] + model(batch["features"])[:, :1]}
