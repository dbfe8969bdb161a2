"""Runs of `ExactTrainer` and the stock Trainer. Run by itself, it stores each one's outcome."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

from everyrank import ExactTrainer, weights_hash

EXAMPLES = Path(__file__).parent.parent / "examples"


def rows(count, seed):
    dice = torch.Generator().manual_seed(seed)
    return [{"input_ids": torch.randint(1, 30, (3 + n % 7,), generator=dice)} for n in range(count)]


def collate(samples):
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def trainer_of(folder, kind=ExactTrainer, dropout=0.1, classifies=False, callbacks=(), **changes):
    """27 rows make two steps of six micro-batches, and a short one of two."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_embd": 16, "n_layer": 1, "n_head": 2}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(**sizes, pad_token_id=0, bos_token_id=0, eos_token_id=0)
    model = (GPT2ForSequenceClassification if classifies else GPT2LMHeadModel)(config)
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "use_cpu": True}
    options |= {"learning_rate": 0.02, "num_train_epochs": 2, "logging_steps": 1, "save_steps": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "disable_tqdm": True}

    def with_classes(samples):
        ids = collate(samples)["input_ids"]
        return {"input_ids": ids, "labels": ids[:, 0] % 2}

    return kind(
        model,
        TrainingArguments(str(folder), **options | changes),
        with_classes if classifies else collate,
        train_dataset=rows(27, seed=0),
        eval_dataset=rows(7, seed=1),
        callbacks=list(callbacks),
        **({} if kind is Trainer else {"global_batch": 12}),
    )


def outcome(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    log = trainer.state.log_history
    found = {key: [row[key] for row in log if key in row] for key in ("loss", "eval_loss")}
    return found | {"weights": weights_hash(trainer.model), "steps": trainer.state.global_step}


def hash_printed_by(example):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / example))
    return output.getvalue().rpartition("weights ")[2].strip()


if __name__ == "__main__":
    folder, checkpoint = map(Path, sys.argv[1:])
    early = {"load_best_model_at_end": True, "num_train_epochs": 20, "bf16": True}
    early |= {"callbacks": [EarlyStoppingCallback(2)], "dataloader_num_workers": 1}
    outcomes = {
        "exact": outcome(trainer_of(folder / "exact")),
        "resumed": outcome(trainer_of(folder / "resumed"), checkpoint),
        "early": outcome(trainer_of(folder / "early", **early)),
        "stock": outcome(trainer_of(folder / "stock", Trainer)),
    }
    outcomes |= {name: hash_printed_by(name) for name in ("exact_trainer.py", "own_loop.py")}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        (folder / "outcomes.json").write_text(json.dumps(outcomes))
