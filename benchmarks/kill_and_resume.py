"""Kill runs at seeded random moments, resume them on random world sizes, and compare hashes."""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from common import command, result, run, run_folder, write_study

STEPS, CHECKPOINT_EVERY = 48, 4
CNN = {"task": "cnn", "dataset": "digits", "steps": STEPS, "checkpoint_every": CHECKPOINT_EVERY}
CNN |= {"max_samples": 1000, "max_test_samples": 200, "global_batch": 96, "micro_batch": 24}


def kill_once(study: Path, name: str, dice: random.Random, tally: Counter) -> None:
    checkpoints, victim = (
        run_folder(study, name) / "checkpoints",
        dice.choice(["rank", "torchrun", "group"]),
    )
    done = _newest_step(checkpoints)
    wanted, in_write = dice.randrange(done, STEPS - 2 * CHECKPOINT_EVERY), dice.random() < 0.4
    ranks, pause, pick = dice.randint(1, 4), dice.uniform(0, 0.1), dice.random()
    stale = set(checkpoints.glob(".step-*"))
    job = psutil.Popen(
        command("train", study, name, ranks=ranks),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if job.poll() is not None:
                raise SystemExit(f"{name} ended with status {job.returncode} before it was killed")
            time.sleep(0.001)

    wait_for(lambda: len(_ranks_of(job)) == ranks)
    (torchrun,), workers = job.children(), _ranks_of(job)
    wait_for(lambda: checkpoints.exists() and _newest_step(checkpoints) >= wanted - 3)
    if in_write:
        # Frozen first, or ranks whose torchrun is killed would have time to finish the write.
        wait_for(
            lambda: (
                set(checkpoints.glob(".step-*/new/*")) - {p for s in stale for p in s.glob("new/*")}
            )
        )
        for worker in workers:
            worker.suspend()
    else:
        time.sleep(pause)
    if victim == "group":
        os.killpg(job.pid, signal.SIGKILL)
    else:
        (torchrun if victim == "torchrun" else workers[int(pick * ranks)]).kill()
    for worker in workers if in_write else ():
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    job.wait()
    deadline = time.monotonic() + 45
    while any(map(_is_alive, workers)):
        if time.monotonic() > deadline:
            raise SystemExit(f"{name}: a rank outlived its launcher")
        time.sleep(0.05)
    tally[f"of {victim}"] += 1
    tally["that left a half-written checkpoint"] += bool(set(checkpoints.glob(".step-*")) - stale)


def _ranks_of(job: psutil.Process) -> list[psutil.Process]:
    """torchrun starts ranks as `python -u`. It also has short-lived children of other kinds."""
    time.sleep(0.05)
    try:
        return [child for child in job.children(recursive=True) if child.cmdline()[1:2] == ["-u"]]
    except psutil.NoSuchProcess:
        return []


def _newest_step(checkpoints: Path) -> int:
    return max((int(path.name.split("-")[1]) for path in checkpoints.glob("step-*")), default=0)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--first", type=int, default=1, help="start at this trial")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    names = [f"trial_{number}" for number in range(arguments.first, arguments.trials + 1)]
    with tempfile.TemporaryDirectory() as folder:
        datasets = {"digits": {"kind": "images", "source": "mnist-5k"}}
        study = write_study(Path(folder), datasets, dict.fromkeys(["unbroken", *names], CNN))
        run("shard", study, "digits")
        run("train", study, "unbroken")
        expected, equal, tally = result(study, "unbroken")["weights_sha256"], 0, Counter()
        for name in names:
            dice = random.Random(f"{arguments.seed} {name}")
            kill_once(study, name, dice, tally)
            saved = _newest_step(run_folder(study, name) / "checkpoints")
            if dice.random() < 0.25 and saved < STEPS - 3 * CHECKPOINT_EVERY:
                kill_once(study, name, dice, tally)
                tally["that were a run's second"] += 1
            saved = _newest_step(run_folder(study, name) / "checkpoints")
            run("train", study, name, ranks=dice.randint(1, 4))
            found = result(study, name)
            if found["resumed_from_step"] != saved:
                raise SystemExit(f"{name}: did not resume from its last checkpoint, step {saved}")
            same = found["weights_sha256"] == expected and all(c["passed"] for c in found["checks"])
            equal += same
            print(
                f"{name}: resumed from step {found['resumed_from_step']} on {found['world_size']} "
                f"ranks: {'same' if same else 'DIFFERENT'}",
                flush=True,
            )
    print("kills:", "; ".join(f"{count} {what}" for what, count in sorted(tally.items())))
    print(f"{equal} of {len(names)} hashes equal the unbroken run's")
    raise SystemExit(equal != len(names))


if __name__ == "__main__":
    main()
