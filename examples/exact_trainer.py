"""A small GPT-2 learns the Python reference, with one hash under `python` and any `torchrun`.

torchrun --standalone --nproc-per-node 3 examples/exact_trainer.py
"""

from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

from everyrank import ExactTrainer, weights_hash

text = torch.tensor(list(topics["specialnames"].encode()))
rows = [{"input_ids": row, "labels": row} for row in text.split(64)[:500]]

set_seed(0)
config = GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
args = TrainingArguments(
    "results/exact_trainer",
    per_device_train_batch_size=8,
    num_train_epochs=1,
    learning_rate=3e-3,
    logging_steps=5,
    use_cpu=not torch.cuda.is_available(),
)
trainer = ExactTrainer(model, args, train_dataset=rows, global_batch=24)
trainer.train()

if trainer.is_world_process_zero():
    print(f"weights {weights_hash(model)}")
