"""Finds out before step 1, not at an epoch's end, that BatchNorm cannot take a lone row."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from everyrank.errors import StudyError
from everyrank.training.batches import Timetable, prepare, to_device
from everyrank.training.models import ModelMaker


def refuse_lone_rows(model: nn.Module, make_model: ModelMaker, timetable: Timetable) -> None:
    """The trial is on a spare model, so that it leaves no trace in the run."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    steps = map(timetable.step, (1, min(timetable.steps, timetable.plan.steps_per_epoch)))
    step = next((step for step in steps if len(step.micro_batches[-1]) == 1), None)
    if not norms or step is None or make_model.task.generates:
        return
    _, batch = prepare(make_model.task, timetable.split, step, len(step.micro_batches) - 1)
    try:
        with torch.no_grad():
            make_model()(to_device(batch, make_model.device))
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise StudyError(
            f"step {step.number} ends with a micro-batch of one row, which this model's BatchNorm "
            f"cannot normalise. Choose a global_batch and micro_batch that leave no single row of "
            f"the {timetable.plan.rows_per_epoch:,}."
        ) from error
