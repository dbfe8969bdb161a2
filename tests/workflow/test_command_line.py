"""What the pipeline reads from Snakemake's command line, beside Snakemake's own parser."""

import shlex
import sys

import pytest
from helpers import ROOT
from snakemake.cli import parse_args

from everyrank.workflow.command_line import CommandLine

SLURM, GPU = "--profile workflow/profiles/slurm", "--profile gpu"


@pytest.fixture
def read(monkeypatch):
    monkeypatch.chdir(ROOT)

    def read(line):
        monkeypatch.setattr(sys, "argv", ["/bin/snakemake", *shlex.split(line)])
        return CommandLine.read(ROOT)

    return read


@pytest.mark.parametrize(
    "line",
    [
        "-c2",
        "cnn -c 2 --configfile a.yaml b.yaml --forcerun train_cnn shard_digits",
        "-npF --cores=all --configfile=a.yaml",
        "-kj4 -R train_cnn --latency-wait 60 --until report",
        "--dry-run --quiet rules host --executor local --default-resources mem_mb=5",
        "--summary",
    ],
)
def test_it_reads_what_snakemake_does(read, line):
    ours, (_, theirs) = read(line), parse_args(shlex.split(line))
    assert ours.config_files == [ROOT / name for name in theirs.configfile or ()]
    assert set(ours.forced) == ({"*"} if theirs.forceall else set(theirs.forcerun or ()))
    assert ours.runs_jobs == (not (theirs.dryrun or theirs.summary))
    assert set(theirs.targets) <= set(ours.words)
    assert not (ours.on_cluster or ours.on_gpu)


@pytest.mark.parametrize("line", [f"{SLURM} {GPU}", f"{GPU} {SLURM} --default-resources mem_mb=9"])
def test_both_profiles_hold_in_either_order(read, line):
    assert (read(line).on_cluster, read(line).on_gpu) == (True, True)
    assert not read(f"{line} --executor local").on_cluster


def test_numbers_in_an_override_are_numbers(read):
    given = read("--config 'experiments={e: {model: {x: 1e-3}}}' results=./out").overrides
    assert given == {"experiments": {"e": {"model": {"x": 0.001}}}, "results": "./out"}
