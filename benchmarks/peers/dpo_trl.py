"""TRL's DPOTrainer on the model and pairs of a DPO experiment. It prints pairs a second."""

import os
import sys
import tempfile

import torch
from datasets import Dataset
from experiment import StepClock, load_experiment, micro_batches
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer


def main() -> None:
    task, split = load_experiment(*sys.argv[1:])
    settings, wanted, clock = task.settings, task.settings.model, StepClock()
    samples = [row[0].sample for rows in micro_batches(task, split) for row in rows]
    pairs = [
        {"prompt": s["messages"], "chosen": s["chosen"], "rejected": s["rejected"]} for s in samples
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            per_device_train_batch_size=settings.micro_batch,
            gradient_accumulation_steps=settings.micro_batches
            // int(os.environ.get("WORLD_SIZE", 1)),
            max_steps=settings.steps,
            learning_rate=settings.optimizer.lr,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            activation_checkpointing=False,
            use_cpu=settings.device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = LoraConfig(
            "CAUSAL_LM",
            r=wanted.lora.rank,
            lora_alpha=wanted.lora.alpha,
            target_modules="all-linear",
        )
        trainer = DPOTrainer(
            wanted.name,
            args=config,
            train_dataset=Dataset.from_list(pairs),
            callbacks=[clock],
            peft_config=lora,
        )
        with torch.no_grad():  # Untimed, as everyrank evaluates before its first step.
            trainer.model(torch.arange(200, device=trainer.model.device)[None])
        trainer.train()
    if trainer.is_world_process_zero():
        print(len(pairs) / clock.seconds)


if __name__ == "__main__":
    main()
