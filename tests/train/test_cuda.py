"""What only a real GPU can show. One card is enough: two ranks then share it."""

import pytest
import torch
from helpers import ROOT, snakemake, write_idx, write_songs, write_study

from everyrank import load_tables
from everyrank.cli import main

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def test_the_doctor_finds_nothing_wrong():
    assert main(["doctor", "--device", "cuda"]) == 0


def test_the_pipeline_gives_one_hash_at_two_world_sizes(tmp_path):
    write_idx(tmp_path / "images")
    datasets = {
        "images": {"kind": "images", "source": tmp_path / "images"},
        "songs": {"kind": "midi", "source": write_songs(tmp_path / "songs")},
    }
    sweep = {"world_size": [1, 2], "strategy": ["exact", "ddp", "fsdp"]}
    common = {"precision": "auto", "micro_batch": 2, "global_batch": 8, "steps": 5, "sweep": sweep}
    experiments = {
        "cnn": {"task": "cnn", "dataset": "images"} | common,
        "piano": {"task": "piano", "dataset": "songs"} | common,
    }
    snakemake(write_study(tmp_path, datasets, experiments), "--profile", ROOT / "gpu")
    tables = load_tables(tmp_path / "results")
    runs, same_bits = tables["runs"], tables["checks"].query("check == 'same_bits'")
    assert (set(runs["device"]), set(runs["world_size"])) == ({"cuda"}, {1, 2})
    assert runs["shared_gpus"].any() == (torch.cuda.device_count() == 1)
    assert (same_bits["passed"] & same_bits["applies"]).tolist() == [True, True]
