"""Small pictures and tables, and the commands that use a run, called in this process."""

import csv
import io
import json
from contextlib import redirect_stdout

import numpy as np
from helpers import sharded_study, train_here
from PIL import Image

from everyrank.cli.parser import _parser

QUICK = {"dataset": "d", "parity_steps": 0, "check_repeatable": False, "evaluate_every": 0}
CNN = QUICK | {"task": "cnn", "steps": 20, "global_batch": 12, "micro_batch": 12}
MLP = QUICK | {"task": "mlp", "steps": 20, "global_batch": 16, "micro_batch": 8}
MLP |= {"optimizer": {"lr": 0.03}}
CLASSES = ("-1", "=cat", "007")


def write_pictures(folder, classes=CLASSES, count=6, seed=0, scale=1, names=None):
    """A class shows as a bright stripe, whose place follows from `CLASSES`."""
    random = np.random.RandomState(seed)
    for kind, name in zip(classes, names or classes, strict=True):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = random.randint(0, 100, (8, 8)).astype(np.uint8)
            pixels[3 * CLASSES.index(kind) : 3 * CLASSES.index(kind) + 2] += 150
            Image.fromarray(np.kron(pixels, np.ones((scale, scale), np.uint8))).save(
                folder / name / f"{number}.png"
            )
    return folder


def trained(folder, dataset, experiment):
    study = sharded_study(folder, {"d": dataset}, {"e": experiment})
    return study.run("e").folder, train_here(study)


def command(*words):
    """Return what it printed. Errors are raised, where `main` would exit."""
    arguments = _parser().parse_args(list(map(str, words)))
    with redirect_stdout(io.StringIO()) as said:
        arguments.action(arguments)
    return said.getvalue()


def predictions(run, source, out, *more):
    command("predict", run, source, "--out", out, *more)
    with out.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scores(run, source, *more):
    return json.loads(command("evaluate", run, source, *more).splitlines()[-1])
