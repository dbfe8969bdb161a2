"""Counts the language tasks' work on the pretend device, and prints it as JSON."""

import json
import sys
import tempfile

import pretend_device
import torch
from counting import COUNTS, count_from_now_on
from lm_lab import lm_model, lm_task, packed_batch
from pretend_device import DEVICE, Operations

from everyrank.tasks.base import SampleSpan
from everyrank.tasks.grpo.settings import Grpo
from everyrank.tasks.grpo.task import GrpoTask
from everyrank.tasks.piano.settings import Piano
from everyrank.tasks.piano.task import PianoTask
from everyrank.train.batches import to_device


def counted(work):
    COUNTS.clear()
    with Operations():
        work()
    return {key: COUNTS[key] for key in ("operations", "waits", "bytes")}


def sampling(folder, sampler):
    """Return the cost of one more token. No completion ends, as no token is the end."""
    model, costs = None, []
    for tokens in (16, 32):
        keys = {"name": folder, "sampler": sampler, "max_new_tokens": tokens, "group_size": 2}
        task = GrpoTask(Grpo(task="grpo", dataset="d", model=keys), {})
        task.stop_tokens = [-1]
        batch = task.make_batch([{"question": "1+1"}, {"question": "10+10"}], True)
        with Operations():
            model = model or task.build_model().to(DEVICE)
            given = (model, to_device(batch, DEVICE), torch.rand(4, tokens).double().to(DEVICE))
        costs.append(counted(lambda task=task, given=given: task._complete(*given)))
    return {key: (costs[1][key] - costs[0][key]) / 16 for key in costs[0]}


def loss(task, batch):
    model = task.build_model().eval()
    expected = task.loss(model, batch).item()
    with Operations():
        model, batch, found = model.to(DEVICE), to_device(batch, DEVICE), []
    costs = counted(lambda: found.append(task.loss(model, batch) / task.count(batch, 1)))
    return costs | {"error": abs(found[0].item() * batch["count"] / expected - 1)}


def main(layers):
    pretend_device.install()
    count_from_now_on()
    found = {}
    for kind in ("llama", "gpt2", "mistral"):
        task = lm_task(lm_model(kind), packs=True)
        found[kind] = loss(task, packed_batch(task))
    vocabulary = {"vocabulary": ["PAD_None", "BOS_None", "EOS_None"]}
    task, piece = PianoTask(Piano(task="piano", dataset="d"), vocabulary), torch.arange(9) % 3
    found["piano"] = loss(
        task, task.prepare([[SampleSpan({"tokens": piece.numpy()}, 0, 9)] * 2], True)
    )
    qwen = {"model_type": "qwen3", "head_dim": 8, "num_hidden_layers": layers}
    with tempfile.TemporaryDirectory() as folder:
        task = lm_task({"config": lm_model()["config"] | qwen})
        task.build_model().save_pretrained(folder)
        task.tokenizer.save_pretrained(folder)
        found |= {sampler: sampling(folder, sampler) for sampler in ("plain", "auto")}
    print(json.dumps(found))


if __name__ == "__main__":
    main(layers=int(sys.argv[1]))
