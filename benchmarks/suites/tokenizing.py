"""The job that tokenizes a corpus, beside the bare `tokenizers` library: time and memory."""

import json
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from common import Usage, command, run, usage_of, write_study
from corpus import TINY_LLAMA, write_corpus

from suites import PEERS, Race, Rival

_TOKENIZER, _CORES = "distilbert/distilgpt2", 2


def races(folder: Path, options: Namespace) -> list[Race]:
    write_corpus(source := folder / "corpus", size := options.text_gb * 1e9)
    model = {"config": TINY_LLAMA, "tokenizer": _TOKENIZER}
    experiments = {"e": {"task": "lm", "dataset": "web", "model": model}}
    study = write_study(folder, {"web": {"kind": "text", "source": source}}, experiments)
    run("shard", study, "web", "--cores", _CORES)
    stored, counts, our_peaks, their_peaks = folder / "results/data/web/tokens", set(), [], []

    def rate(usage: Usage, tokens: int, peaks: list[float]) -> float:
        counts.add(tokens)
        if len(counts) > 1:
            raise SystemExit(f"the counts of tokens differ: {counts}")
        peaks.append(usage.peak_mb)
        return size / 1e6 / usage.seconds

    def ours() -> float:
        shutil.rmtree(stored, ignore_errors=True)
        usage = usage_of(command("tokenize_text", study, "e", "--cores", _CORES))
        (manifest,) = stored.glob("*/train/manifest.json")
        return rate(usage, json.loads(manifest.read_text())["tokens"], our_peaks)

    def theirs() -> float:
        usage = usage_of([sys.executable, PEERS / "bare_tokenizers.py", _TOKENIZER, source])
        return rate(usage, int(usage.output.split()[-1]), their_peaks)

    work, peer = f"Tokenizing {options.text_gb:g} GB", "bare `tokenizers`"
    return [
        Race(work, "MB/s", ours, [Rival(peer, theirs)]),
        # The peaks of the runs that were just timed.
        Race(
            work, "MB at the peak (less is better)", our_peaks.pop, [Rival(peer, their_peaks.pop)]
        ),
    ]
