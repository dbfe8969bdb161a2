"""Small studies and data, and ways to run them as users do."""

import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import time
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import mido
import numpy as np
import pytest
import zstandard

from everyrank import ShardDataset, load_study
from everyrank.cli.jobs import main_of
from everyrank.study.jobs import shard_dataset
from everyrank.study.state import StudyState

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
DIGITS_REWARD = "def digits(_, completion, answer):\n    return sum(map(str.isdigit, completion))\n"
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the real data in ../shared is absent"
)


def write_study(folder, datasets, experiments=None, name="study.yaml", results="results"):
    folder.mkdir(parents=True, exist_ok=True)
    document = {"results": folder / results, "datasets": datasets, "experiments": experiments}
    path = folder / name
    path.write_text(json.dumps(document, indent=1, default=str, ensure_ascii=False))
    return path


def sharded_study(folder, datasets, experiments=None):
    study = load_study(write_study(folder, datasets, experiments))
    for name in datasets:
        shard_dataset(study, name)
    return study


def shard(folder, **dataset):
    """Shard one dataset, and return its record and its samples by split."""
    data = sharded_study(folder, {"d": dataset}).layout.data("d")
    record = json.loads((data / "dataset.json").read_text())
    return record, {split: list(ShardDataset(data / split)) for split in record["splits"]}


def records_of(path, names=None, **settings):
    """Return the rows of any file of records."""
    from everyrank.data.sources.base import reader_of
    from everyrank.data.sources.records.files import open_file
    from everyrank.data.sources.table.settings import Table

    reader = reader_of(Table(kind="table", source=str(path), **settings))
    return (row for _, row in open_file(reader, path.name, path, names=names).records())


def messages_in(record):
    return [finding["message"] for finding in record["findings"]]


def codes_in(record):
    return [finding["code"] for finding in record["findings"]]


def in_source_order(splits):
    return sorted((s for samples in splits.values() for s in samples), key=lambda s: s["__key__"])


def run(*command, cwd=None, check=True, env=None, seconds=900):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=seconds,
    )
    assert not check or done.returncode == 0, done.stdout
    return done


def launch_command(ranks, script, *arguments):
    command = [sys.executable, ROOT / "scripts/launch.py", "torchrun", "--nproc-per-node", ranks]
    command += [script, *arguments]
    return list(map(str, command))


def torchrun(ranks, script, *arguments, **options):
    """Start a user's script as a user would: one rank with plain Python, and more with torchrun."""
    start = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    start = [*start, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    return run(sys.executable, *start, script, *arguments, **options).stdout


def on_ranks(ranks, study, *jobs):
    """Run several experiments or audits in one torchrun job, as starting it is the slow part."""
    return run(
        *launch_command(ranks, ROOT / "tests/support/on_ranks.py", study.files[0], *jobs)
    ).stdout


def audit(study, name):
    """Run the audit's script in this process, and return its record."""
    main_of("audit")(Namespace(study=study.files[0], dataset=name, key=None))
    return StudyState(study).audit(name)


def train_here(study, experiment="e", run=None, force=False):
    """Train on one rank in this process, which for a tiny model takes a fraction of a second."""
    from everyrank.train.job import Job, train

    return train(Job.from_study(study, study.run(experiment, run), force))


def replay_here(monkeypatch):
    """Have `reproduce`, `diff` and `trace` train in this process, on one rank."""
    from everyrank.cli.reproduce import second_run

    def launch(command, *_, **__):
        second_run.train_on_this_rank(second_run.SecondRun.from_text(command[1]))

    monkeypatch.setattr(second_run, "launch", launch)


class Killed(BaseException):
    pass


@contextmanager
def killed_after(step):
    """End `train_here` as a kill would, once this step's checkpoint is written."""
    from everyrank.train.checkpoint.store import CheckpointStore

    save = CheckpointStore.save

    def save_and_die(store, checkpoint):
        save(store, checkpoint)
        if checkpoint.history.step == step:
            raise Killed

    with patch.object(CheckpointStore, "save", save_and_die), pytest.raises(Killed):
        yield


def own_task_study(folder, task, file="ordinary_tasks.py", **settings):
    """Return a sharded study whose experiment `e` has four steps of one of the tests' tasks."""
    experiment = {"task": f"{ROOT}/tests/support/{file}:{task}", "dataset": "rows", "steps": 4}
    experiment |= {"global_batch": 8, "micro_batch": 4} | settings
    return sharded_study(
        folder, {"rows": {"kind": "table", "source": "demo-table"}}, {"e": experiment}
    )


def snakemake_command(study, *arguments):
    snakefile = ["--snakefile", ROOT / "Snakefile", "--cores", "2"]
    given = ["--configfile", study] if study else []
    return list(map(str, [sys.executable, "-m", "snakemake", *arguments, *snakefile, *given]))


def snakemake(study, *arguments, check=True):
    return run(*snakemake_command(study, *arguments), cwd=study.parent, check=check)


def result_of(study, experiment):
    return json.loads((study.run(experiment).folder / "result.json").read_text())


def steps_of(study, experiment):
    return json.loads((study.run(experiment).folder / "steps.json").read_text())["steps"]


def checks_of(record):
    return {check["check"]: check for check in record["checks"]}


def messages_of(record, code):
    return [finding["message"] for finding in record["findings"] if finding["code"] == code]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def write_idx(folder, prefix="train", count=150, side=12, classes=3, seed=0):
    """Write images whose class shows as a bright row, sorted by class."""
    random = np.random.RandomState(seed)
    labels = np.sort(np.arange(count) % classes).astype(np.uint8)
    images = random.randint(0, 120, (count, side, side)).astype(np.uint8)
    images[np.arange(count), labels * 2] += 120
    folder.mkdir(parents=True, exist_ok=True)
    header = struct.pack(">IIII", 0x803, count, side, side)
    (folder / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
    header = struct.pack(">II", 0x801, count)
    (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return images, labels


def write_songs(folder, count=12):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        random, song = np.random.RandomState(number), mido.MidiFile()
        track = song.add_track()
        for pitch in 60 + random.randint(-2, 3, 5 + 3 * number).cumsum():
            track.append(mido.Message("note_on", note=pitch, velocity=80))
            track.append(mido.Message("note_off", note=pitch, time=240))
        song.save(folder / f"{number}.mid")
    return folder


def tar_of(members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def zstd(data, checksum=True):
    return zstandard.ZstdCompressor(write_checksum=checksum).compress(data)


def mesh(seed=0, vertices=20):
    random = np.random.RandomState(seed)
    return {
        "vertices": random.rand(vertices, 3).astype(np.float32),
        "faces": random.randint(0, vertices, (30, 3)),
        "caption": f"mesh {seed}",
    }


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def write_documents(path, count=40):
    path.write_text("".join(f'{{"text": "document {number}"}}\n' for number in range(count)))
    return path


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def check_out(commit, folder):
    """Write the tree of a commit into a new folder."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
