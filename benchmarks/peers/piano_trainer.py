"""transformers' Trainer on the model and rows of a piano experiment. It prints tokens a second.

It runs plain causal attention, which lets packed pieces see each other, and is its fastest way.
"""

import os
import sys
import tempfile

from experiment import StepClock, load_experiment, micro_batches
from transformers import LlamaForCausalLM, Trainer, TrainingArguments


def main() -> None:
    task, split = load_experiment(*sys.argv[1:])
    settings, clock = task.settings, StepClock()
    batches = (task.prepare(rows, training=True) for rows in micro_batches(task, split))
    rows = [{"input_ids": row, "labels": row} for batch in batches for row in batch["inputs"]]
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
        model = LlamaForCausalLM(task.config())
        trainer = Trainer(model, options, train_dataset=rows, callbacks=[clock])
        trainer.train()
    if trainer.is_world_process_zero():
        print(len(rows) * settings.model.max_seq_len / clock.seconds)


if __name__ == "__main__":
    main()
