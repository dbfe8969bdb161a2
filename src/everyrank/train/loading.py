"""Builds a finished run's model through its task, and gives it the stored weights."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn.parameter import is_lazy

from everyrank.core.seeding import preserving_rng_state, seed_everything
from everyrank.data.sources.causes import abridged
from everyrank.tasks.base import Task
from everyrank.tasks.loading import load_task
from everyrank.tasks.specialized import loads_starting_weights, saves_frozen_weights
from everyrank.train.init_from import warm_start_task
from everyrank.train.stored import StoredRun, opened
from everyrank.train.uses import FrozenModels, build_model, find_used_weights
from everyrank.utils import migrations
from everyrank.utils.errors import DataError, bullets


def load_model(run_dir: str | Path, device: str | torch.device = "cpu") -> nn.Module:
    """Return a run's model in evaluation mode. `run_dir` may also be its `best/` or `ema/`.

    The model's `dataset_info` has the facts about its data, such as `classes`.
    """
    with preserving_rng_state(), opened(run_dir) as run:
        task, model = restore(run, device)
    model.dataset_info = task.info  # type: ignore[assignment]
    return model.to(device).eval()


def restore(run: StoredRun, device: str | torch.device = "cpu") -> tuple[Task, nn.Module]:
    """The seeds are those of training, so what the file leaves out is built as it was then.

    The model is on the CPU. `device` is for those that its task `uses`.
    """
    seed_everything(run.settings.seed, "task")
    task = load_task(run.settings, run.dataset["info"])
    task.revisions, task.is_restoring = run.result.get("revisions", {}), True
    task.starting_weights = run.starting_weights()
    task.run_state.step = task.run_state.steps = run.result["metrics"]["steps"]
    task.run_state.steps_per_epoch = run.result.get("steps_per_epoch", 1)
    task.run_state.uses = FrozenModels(
        list(run.settings.uses),
        lambda name: load_model(find_used_weights(run.folder, run.result, name), device),
    )

    def build(from_start: bool = True) -> nn.Module:
        if from_start and run.result["starting_weights"] and not task.starting_weights:
            raise DataError(
                f"{run.folder}: builds on the weights in {run.result['starting_weights']}, which "
                "are gone or have changed. Restore them there, or beside the run as they lay."
            )
        seed_everything(run.settings.seed, "first weights")
        model = build_model(task)
        if from_start and task.starting_weights and not loads_starting_weights(task):
            warm_start_task(task, model)
        return model

    task.run_state.first_model = build
    model = build(loads_starting_weights(task) or not saves_frozen_weights(task))
    _load_weights(task, model, run.weights)
    return task, model


def _load_weights(task: Task, model: nn.Module, path: Path) -> None:
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise DataError(f"{path}: cannot be read ({error}). Restore it.") from error
    own = model.state_dict(keep_vars=True)
    if isinstance(ties := getattr(model, "_tied_weights_keys", None), dict):
        stored = migrations.tied_weights(stored, ties, own)
    filled = {id(own[name]) for name in stored if name in own}  # A tied weight has several names.
    if not saves_frozen_weights(task):
        filled |= {id(weight) for weight in model.parameters() if not weight.requires_grad}
    shaped = [name for name in stored if name in own and not is_lazy(own[name])]
    faults = {
        "missing": [name for name, tensor in own.items() if id(tensor) not in filled],
        "unexpected": [name for name in stored if name not in own],
        "of another shape": [name for name in shaped if stored[name].shape != own[name].shape],
    }
    if lines := [
        f"{len(names)} {what}: {abridged(names)}" for what, names in faults.items() if names
    ]:
        raise DataError(
            f"{path}: does not fit the model that {task.settings.task} builds now:{bullets(lines)}"
            "\nRestore the task's code as it was when the run was trained."
        )
    model.load_state_dict(stored, strict=False)
