"""What `ExactTrainer` cannot honour, and so refuses."""

import json
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME
from transformers.trainer_callback import ExportableState

from everyrank.utils.errors import TrainingError, bullets

PLAN_FILE = "exact_trainer.json"

_ADDS_FLOATS = "it would add gradients as floats"
_TUNES_ITSELF = "its kernels need not repeat their bits"
_HAS_TO_BE_OFF = {
    "auto_find_batch_size": "the bits depend on the batch size",
    "batch_eval_metrics": "it needs accelerate's loader, which shares the samples out",
    "dataloader_drop_last": "every sample is used",
    "deepspeed": _ADDS_FLOATS,
    "enable_jit_checkpoint": "it saves in the middle of a step",
    "fp16": "loss scaling is not supported, and bf16 needs none",
    "fsdp": _ADDS_FLOATS,
    "ignore_data_skip": "a resumed run goes on where it was, at no cost",
    "parallelism_config": _ADDS_FLOATS,
    "torch_compile": _TUNES_ITSELF,
    "use_liger_kernel": _TUNES_ITSELF,
}
# These update or swap the weights within a pass, of which the ranks run different numbers.
_OPTIMIZERS_IN_PASSES = ("lomo", "layerwise", "schedule_free")
_DECIDE_THE_ORDER = ("get_train_dataloader", "_get_train_sampler", "get_batch_samples")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise TrainingError(f"ExactTrainer cannot keep one hash like this:{bullets(problems)}")


def refuse_options(args: Any) -> None:
    problems = [f"remove {key}: {why}" for key, why in _HAS_TO_BE_OFF.items() if getattr(args, key)]
    if args.gradient_accumulation_steps != 1:
        problems.append("remove gradient_accumulation_steps: global_batch takes its place")
    if args.train_sampling_strategy not in ("random", "sequential"):
        problems.append("set train_sampling_strategy to random or sequential")
    if args.include_num_input_tokens_seen != "no":
        problems.append("remove include_num_input_tokens_seen: it needs equally busy ranks")
    if any(part in args.optim for part in _OPTIMIZERS_IN_PASSES):
        problems.append("choose another optim: this one changes the weights within a pass")
    if args.n_gpu > 1:
        problems.append("start it with torchrun, or let CUDA_VISIBLE_DEVICES name one GPU")
    _refuse(problems)


def refuse_set_up(trainer: Any) -> None:
    problems = [
        f"remove your {name}: ExactTrainer decides the order of the samples"
        for name in _DECIDE_THE_ORDER
        if getattr(type(trainer), name) is not getattr(Trainer, name)
    ]
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        problems.append(f"take DeepSpeed or FSDP out of accelerate's configuration: {_ADDS_FLOATS}")
    held_out = trainer.eval_dataset
    others = held_out.values() if isinstance(held_out, dict) else [held_out]
    if any(isinstance(dataset, IterableDataset) for dataset in (trainer.train_dataset, *others)):
        problems.append("use datasets with __len__ and __getitem__, in place of iterable ones")
    _refuse(problems)


def refuse_checkpoint(trainer: Any, folder: Path, plan: dict[str, Any]) -> None:
    if not ((folder / PLAN_FILE).exists() and (folder / OPTIMIZER_NAME).exists()):
        raise TrainingError(
            f"{folder}: is not ExactTrainer's, or was saved with save_only_model. To start a new "
            "run from its weights, load them with from_pretrained."
        )
    then = json.loads((folder / PLAN_FILE).read_bytes())
    problems = [
        f"set {key} back to {then[key]}, as in {folder}; it is {value}"
        for key, value in plan.items()
        if then[key] != value
    ]
    has_state = any(isinstance(c, ExportableState) for c in trainer.callback_handler.callbacks)
    if has_state and not trainer.args.restore_callback_states_from_checkpoint:
        problems.append("set restore_callback_states_from_checkpoint: a callback has a state")
    _refuse(problems)
