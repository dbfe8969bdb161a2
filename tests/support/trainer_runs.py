"""Runs of `ExactTrainer` and the stock Trainer. Run by itself, it stores each one's outcome."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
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

EXAMPLES = Path(__file__).parents[2] / "examples"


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


class Unfreezes(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        model.bert.requires_grad_(state.epoch >= 1)


STATEFUL = ("mixtral", "dynamic_rope", "seeded_collator", "unfreezing")


def stateful_trainer(folder, case, **masking):
    """Parts of transformers that keep state between batches, or save weights in another form."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    if case == "mixtral":
        config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=2)
    elif case == "dynamic_rope":
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10.0}
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=4, rope_parameters=rope)
    else:
        config = transformers.BertConfig(**sizes)
    if is_masked := config.model_type == "bert":
        masking = {"seed": 42, "mlm_probability": 0.5} | masking
    kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    words = Tokenizer(WordLevel({str(n): n for n in range(30)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", mask_token="2"
    )
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "use_cpu": True}
    options |= {"learning_rate": 0.02, "num_train_epochs": 2, "logging_steps": 1, "save_steps": 2}
    return ExactTrainer(
        kind.from_config(config),
        TrainingArguments(str(folder), **options, eval_strategy="epoch", disable_tqdm=True),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=is_masked, **masking),
        train_dataset=rows(27, seed=0),
        eval_dataset=rows(7, seed=1),
        callbacks=[Unfreezes()] if case == "unfreezing" else [],
        global_batch=12,
    )


def batches_evaluated_here(trainer):
    calls = []
    trainer.model.register_forward_hook(lambda *_: calls.append(None))
    trainer.evaluate()
    return len(calls)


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
    outcomes |= {case: outcome(stateful_trainer(folder / case, case)) for case in STATEFUL}
    outcomes["evaluated_here"] = batches_evaluated_here(trainer_of(folder / "evaluated"))
    outcomes |= {name: hash_printed_by(name) for name in ("exact_trainer.py", "own_loop.py")}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        (folder / "outcomes.json").write_text(json.dumps(outcomes))
