"""Finds a micro-batch that BatchNorm cannot normalise, before it costs a run."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from everyrank.tasks.specialized import generates
from everyrank.train.batches import BatchSampler, prepare, to_device
from everyrank.train.model_factory import ModelFactory
from everyrank.utils.errors import StudyError


def check_batch_norm_rows(
    model: nn.Module, make_model: ModelFactory, sampler: BatchSampler
) -> None:
    """The trial is on a spare model, so that it leaves no trace in the run."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    steps = map(sampler.step, (1, min(sampler.steps, sampler.plan.steps_per_epoch)))
    step = next((step for step in steps if len(step.micro_batches[-1]) == 1), None)
    if not norms or step is None or generates(make_model.task):
        return
    _, batch = prepare(make_model.task, sampler.split, step, len(step.micro_batches) - 1)
    try:
        with torch.no_grad():
            make_model()(to_device(batch, make_model.device))
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise StudyError(
            f"step {step.number} ends with a micro-batch of one row, which this model's BatchNorm "
            f"cannot normalise. Choose a global_batch and micro_batch that leave no single row of "
            f"the {sampler.plan.rows_per_epoch:,}."
        ) from error
