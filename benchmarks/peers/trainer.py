"""transformers' Trainer on the rows of an experiment that packs tokens.

It runs plain causal attention, which lets packed pieces see each other, and is its fastest way.
"""

import os
import tempfile
from typing import Any

from experiment import StepClock, micro_batches
from torch.nn.functional import pad
from transformers import Trainer, TrainingArguments

from everyrank import ShardDataset, Task


def print_tokens_a_second(model: Any, task: Task, split: ShardDataset) -> None:
    settings, clock = task.settings, StepClock()
    batches = (task.prepare(rows, training=True) for rows in micro_batches(task, split))
    width = settings.model.max_seq_len
    inputs = (pad(row, (0, width - len(row))) for batch in batches for row in batch["inputs"])
    rows = [{"input_ids": row, "labels": row} for row in inputs]
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder,
            per_device_train_batch_size=settings.micro_batch,
            gradient_accumulation_steps=settings.micro_batches // ranks,
            num_train_epochs=1,
            learning_rate=settings.optimizer.lr,
            optim="adamw_torch_fused",
            bf16=settings.precision == "bf16",
            use_cpu=settings.device == "cpu",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, options, train_dataset=rows, callbacks=[clock])
        trainer.train()
    if trainer.is_world_process_zero():
        print(len(rows) * width / clock.seconds)
