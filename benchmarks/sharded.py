"""Peak memory and step time of a piano model: unsharded, with `shard_weights`, and under `fsdp`."""

import argparse
import json
import tempfile
from pathlib import Path

from common import result, run, run_folder, write_study

WAYS = {"unsharded": {}, "sharded": {"shard_weights": True}, "fsdp": {"strategy": "fsdp"}}


def peaks_mb(study: Path, name: str) -> list[float]:
    ranks = [json.loads(path.read_text()) for path in run_folder(study, name).glob("rank*.json")]
    return [max(epoch["peak_memory_mb"] for epoch in rank["epochs"]) for rank in ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="large")
    parser.add_argument("--tokens", type=int, default=256, help="in a row")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    piano = {"task": "piano", "dataset": "songs", "device": options.device, "steps": options.steps}
    piano |= {"global_batch": options.ranks, "micro_batch": 1, "max_test_samples": 1}
    piano |= {"parity_steps": 0, "keep_best": False}
    piano |= {"model": {"preset": options.preset, "max_seq_len": options.tokens}}
    with tempfile.TemporaryDirectory() as folder:
        songs = {"songs": {"kind": "midi", "source": "bach-chorales"}}
        study = write_study(Path(folder), songs, {name: piano | way for name, way in WAYS.items()})
        run("shard", study, "songs")
        print("| | Peak of a rank, MiB | A step | Hash |\n" + "| --- " * 4 + "|")
        for name in WAYS:
            run("train", study, name, ranks=options.ranks)
            found, peaks = result(study, name), peaks_mb(study, name)
            seconds = options.ranks / found["metrics"]["samples_per_s"]
            cells = (f"{min(peaks):,.0f} to {max(peaks):,.0f}", f"{seconds:.1f} s")
            print(f"| {name} | {' | '.join(cells)} | {found['weights_sha256'][:8]} |", flush=True)


if __name__ == "__main__":
    main()
