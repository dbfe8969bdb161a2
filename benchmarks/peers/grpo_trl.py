"""TRL's GRPOTrainer on the model and prompts of a GRPO experiment. It prints steps a second."""

import os
import sys
import tempfile

import torch
from datasets import Dataset
from experiment import StepClock, load_experiment, micro_batches
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from everyrank.tasks.grpo.rewards import accuracy


def reward(completions: list, answer: list[str], **_: object) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [accuracy(turns[-1]["content"], reference) for turns, reference in pairs]


def warm_up(trainer: GRPOTrainer, turns: list, tokens: int) -> None:
    """Give one untimed answer, as everyrank does when it evaluates before its first step."""
    prompt = trainer.processing_class.apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    trainer.model.generate(**prompt.to(trainer.model.device), max_new_tokens=tokens)


def main() -> None:
    task, split = load_experiment(*sys.argv[1:])
    settings, wanted, clock = task.settings, task.settings.model, StepClock()
    samples = [row[0].sample for rows in micro_batches(task, split) for row in rows]
    problems = [
        {"prompt": [{"role": "user", "content": sample["question"]}], "answer": sample["answer"]}
        for sample in samples
    ]
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            # One group in each pass, so that no prompt is padded. All are sampled at once.
            per_device_train_batch_size=wanted.group_size,
            gradient_accumulation_steps=settings.global_batch // ranks,
            num_generations=wanted.group_size,
            max_completion_length=wanted.max_new_tokens,
            max_steps=settings.steps,
            shuffle_dataset=False,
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
        prompts = Dataset.from_list(problems)
        trainer = GRPOTrainer(
            wanted.name, reward, config, prompts, callbacks=[clock], peft_config=lora
        )
        warm_up(trainer, problems[0]["prompt"], wanted.max_new_tokens)
        trainer.train()
    if trainer.is_world_process_zero():
        print(settings.steps / clock.seconds)


if __name__ == "__main__":
    main()
