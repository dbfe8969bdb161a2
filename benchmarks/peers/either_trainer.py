"""A small LLaMA under either Trainer: either_trainer.py DEVICE exact|stock, under torchrun."""

import os
import sys
import tempfile

import torch
from experiment import StepClock
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from everyrank import ExactTrainer

STEPS, GLOBAL_BATCH, MICRO_BATCH, TOKENS = 10, 16, 4, 256


def main(device: str, kind: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_attention_heads=4, **sizes))
    tokens = torch.randint(1024, (STEPS * GLOBAL_BATCH, TOKENS))
    passes = GLOBAL_BATCH // MICRO_BATCH // int(os.environ["WORLD_SIZE"])
    clock = StepClock()
    given = {"train_dataset": [{"input_ids": row, "labels": row} for row in tokens]}
    given |= {"callbacks": [clock]}
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=1 if kind == "exact" else passes,
            num_train_epochs=1,
            use_cpu=device == "cpu",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        if kind == "exact":
            trainer = ExactTrainer(model, options, global_batch=GLOBAL_BATCH, **given)
        else:
            trainer = Trainer(model, options, **given)
        trainer.train()
    if trainer.is_world_process_zero():
        print(tokens.numel() / clock.seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
