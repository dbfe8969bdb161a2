"""Kill ranks, and let others join and leave, at seeded random moments. Then compare the hashes."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from common import SCRIPTS, result, run, run_folder, write_study

_LLAMA = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64}
_LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 2}
DATASETS = {
    "cnn": {"kind": "images", "source": "mnist-5k"},
    "piano": {"kind": "midi", "source": "bach-chorales"},
    "lm": {"kind": "text", "source": "python-docs"},
}
TASKS = {
    "cnn": {"global_batch": 48, "micro_batch": 8, "max_samples": 500},
    "piano": {"global_batch": 6, "micro_batch": 1, "model": {"dropout": 0.1}},
    "lm": {"global_batch": 12, "micro_batch": 2, "model": {"config": _LLAMA, "max_seq_len": 128}},
}
SHARED = {"elastic": True, "checkpoint_every": 5, "evaluate_every": 10, "max_test_samples": 2}
SHARED |= {"cross_check_every": 20, "world_size": 2}
_STEPS_AN_EVENT = 25
_WITHIN_S = 300


class Soak:
    """One job. Its ranks are frozen while a joiner starts, so that it has steps left to join."""

    def __init__(self, study: Path, name: str, dice: random.Random) -> None:
        self.study, self.name, self.dice = study, name, dice
        self.log, self.folder = study.with_name(f"{name}.log"), run_folder(study, name)
        launcher = [SCRIPTS / "launch.py", "--elastic", self.folder, "torchrun"]
        self.job = self._start(*launcher, "--nproc-per-node=2", SCRIPTS / "train.py", study, name)
        self.joiners: list[psutil.Popen] = []

    def _start(self, *arguments: object) -> psutil.Popen:
        with self.log.open("a") as log:
            variables = os.environ | {"MASTER_ADDR": "127.0.0.1"}
            command = list(map(str, [sys.executable, *arguments]))
            return psutil.Popen(command, stdout=log, stderr=log, env=variables)

    def _wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _WITHIN_S
        while not condition():
            if self.job.poll() is not None or time.monotonic() > deadline:
                self.end()
                raise SystemExit(f"{self.name} has ended or is stuck:\n{self.log.read_text()}")
            time.sleep(0.002)

    def _starts(self) -> int:
        return self.log.read_text().count("the ranks start again")

    def _saved(self) -> int:
        names = (path.name for path in self.folder.glob("checkpoints/step-*"))
        return max((int(name.split("-")[1]) for name in names), default=0)

    def _ranks(self) -> list[psutil.Process]:
        below = (p for job in (self.job, *self.joiners) for p in job.children(recursive=True))
        return [process for process in below if process.cmdline()[1:2] == ["-u"]]

    def _join(self) -> None:
        frozen = self._ranks()
        for rank in frozen:
            rank.suspend()
        stop = Path(self.job.children()[0].environ()["EVERYRANK_JOB"], "stop")
        self.joiners.append(self._start("-m", "everyrank", "join", self.study, self.name))
        self._wait_for(stop.exists)
        for rank in frozen:
            rank.resume()

    def _leave(self, how: signal.Signals) -> None:
        joiner = self.joiners.pop(self.dice.randrange(len(self.joiners)))
        for process in [*joiner.children(recursive=True), joiner]:  # As a scheduler does.
            with suppress(psutil.NoSuchProcess):
                process.send_signal(how)
        joiner.wait()

    def event(self) -> str:
        """Wait until the ranks train again, and then disturb them."""
        self._wait_for(lambda: self.log.read_text().count(" steps; an epoch") > self._starts())
        starts, saved, dice = self._starts(), self._saved(), self.dice
        self._wait_for(lambda: self._saved() > saved)
        kinds = ["kill of a rank", "kill of a rank in a save"] * 2
        kinds += ["preemption of a joiner", "kill of a joiner"] if self.joiners else ["join"] * 2
        kind, pause, pick = dice.choice(kinds), dice.uniform(0, 0.3), dice.random()
        ranks = self._ranks()
        if kind.endswith("save"):
            self._wait_for(lambda: any(self.folder.glob("checkpoints/.step-*.partial")))
        else:
            time.sleep(pause)
        if kind == "join":
            self._join()
        elif kind.endswith("joiner"):
            self._leave(signal.SIGKILL if kind.startswith("kill") else signal.SIGTERM)
        else:
            ranks[int(pick * len(ranks))].kill()
        self._wait_for(lambda: self._starts() > starts)
        return kind

    def end(self) -> None:
        for job in (self.job, *self.joiners):
            with suppress(psutil.NoSuchProcess):
                job.kill()


def _outcome(study: Path, name: str) -> list:
    record, steps = result(study, name), run_folder(study, name) / "steps.json"
    has_passed = all(check["passed"] for check in record["checks"])
    return [record["weights_sha256"], record["ledger"], json.loads(steps.read_text()), has_passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    tally, are_equal = Counter[str](), []
    for number, task in enumerate(given.tasks):
        events = len(range(number, given.events, len(given.tasks)))
        settings = SHARED | TASKS[task] | {"task": task, "dataset": "data"}
        settings["steps"] = _STEPS_AN_EVENT * (events + 1)
        with tempfile.TemporaryDirectory() as folder:
            experiments = dict.fromkeys(("unbroken", task), settings)
            study = write_study(Path(folder), {"data": DATASETS[task]}, experiments)
            run("shard", study, "data")
            run("train", study, "unbroken", ranks=1)
            soak = Soak(study, task, random.Random(f"{given.seed} {task}"))
            tally.update(soak.event() for _ in range(events))
            if any([soak.job.wait(), *(joiner.wait() for joiner in soak.joiners)]):
                raise SystemExit(f"{task} has failed:\n{soak.log.read_text()}")
            expected, found = (_outcome(study, name) for name in experiments)
            are_equal.append(found == expected and found[-1])
            restarts = len(result(study, task)["restarts"])
            print(f"{expected[0]}  {task}, unbroken on 1 rank")
            print(f"{found[0]}  {task}, after {restarts} restarts", flush=True)
    print("; ".join(f"{kind}: {count}" for kind, count in sorted(tally.items())))
    print(
        f"{sum(are_equal)} of {len(are_equal)} runs have the unbroken run's hash, steps and ledger"
    )
    raise SystemExit(not all(are_equal))


if __name__ == "__main__":
    main()
