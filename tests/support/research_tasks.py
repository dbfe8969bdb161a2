"""Tasks that need more of a step than one loss and one optimizer."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from everyrank import Task


def layers():
    return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


class Annealed(Task):
    def build_model(self):
        torch.manual_seed(0)
        return layers()

    def loss(self, model, batch):
        return summed(model, batch, self.step)


def summed(model, batch, step):
    logits = model(batch["features"])
    return cross_entropy(logits, batch["label"], reduction="sum") + logits.square().sum() / (
        step + 1
    )


class InPhases(Annealed):
    phases = {"body": ["0.*", "2.*"], "head": ["2.*", "4.*"]}

    def loss(self, model, batch):
        return summed(model, batch, self.step * (3 if self.phase == "head" else 1))


class Student(Annealed):
    def build_model(self):
        torch.manual_seed(0)
        return nn.Linear(16, 2)

    def loss(self, model, batch):
        targets = self.uses["teacher"](batch["features"])
        return mse_loss(model(batch["features"]), targets, reduction="sum")


class NewHead(Annealed):
    def build_model(self):
        model = self.uses["teacher"]
        torch.manual_seed(1)
        model[4] = nn.Linear(8, 2)
        return model


class Thaws(Annealed):
    def loss(self, model, batch):
        model[0].requires_grad_(self.step > 3)
        return super().loss(model, batch)


def with_penalty(model, batch):
    features = batch["features"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(features).sum(), features, create_graph=True)
    return summed(model, batch, 1) + slope.square().sum()


class Penalised(Annealed):
    def loss(self, model, batch):
        return with_penalty(model, batch)


class Skips(InPhases):
    def loss(self, model, batch):
        return torch.zeros(()) if self.step == 2 else super().loss(model, batch)


class Gaussian(Annealed):
    def loss(self, model, batch):
        mean, log_scale = model(batch["features"]).unbind(1)
        return -torch.distributions.Normal(mean, log_scale.exp()).log_prob(batch["label"]).sum()


class WithScheduler(Annealed):
    def build_optimizer(self, groups):
        optimizer = torch.optim.SGD(groups)
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return optimizer


class SetsItsRate(Annealed):
    def build_optimizer(self, groups):
        self.optimizer = torch.optim.SGD(groups)
        return self.optimizer

    def loss(self, model, batch):
        if self.step == 3:
            self.optimizer.param_groups[0]["lr"] = 0.123
        return super().loss(model, batch)


class Translates(Task):
    def build_model(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        sizes["dtype"] = "bfloat16"  # As after loading such a checkpoint and calling `float()`.
        return T5ForConditionalGeneration(T5Config(vocab_size=9, decoder_start_token_id=0, **sizes))

    def loss(self, model, batch):
        tokens = (batch["features"].abs() * 7).long() % 9
        return model(input_ids=tokens, labels=tokens[:, :4].contiguous()).loss * len(tokens)
