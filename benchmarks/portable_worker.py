"""One process of portable.py and portable_cost.py, which may run on an emulated processor.

It starts no other Python, as that would leave the emulator.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from everyrank import load_study
from everyrank.study.jobs import shard_dataset
from everyrank.train.job import Job, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--portable", action="store_true", help="else train the other runs")
    parser.add_argument("--shard", action="store_true")
    arguments = parser.parse_args()
    study = load_study(arguments.study)
    machine = torch.cpu.get_capabilities()
    found = {"processor": f"{machine['cpu_name']}, L2 {machine['l2_cache_size'] >> 10} KiB"}
    found |= {"hashes": {}, "cpu_seconds": {}}
    for name in study.datasets if arguments.shard else ():
        shard_dataset(study, name)
        record = json.loads((study.layout.data(name) / "dataset.json").read_text())
        found["hashes"][f"shards: {name}"] = record["fingerprint"]
    for run in study.runs:
        if run.settings.portable == arguments.portable:
            started = time.process_time()
            result = train(Job.from_study(study, run))
            found["cpu_seconds"][run.experiment] = time.process_time() - started
            found["hashes"][run.experiment] = result["weights_sha256"]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
