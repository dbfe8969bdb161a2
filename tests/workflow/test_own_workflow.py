"""everyrank as a module of a user's workflow, and a folder made by `everyrank init`."""

import re
import shutil
import sys

import pytest
from helpers import ROOT, run

from everyrank.cli import main


def snakemake_in(folder, *arguments, **options):
    return run(
        sys.executable, "-m", "snakemake", "--cores", 2, *arguments, cwd=folder, **options
    ).stdout


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "examples/own_workflow", tmp_path / "example")


def test_the_example_is_planned_with_its_commands(example):
    assert "scripts/train.py" in snakemake_in(example, "--dry-run", "--printshellcmds")


def test_a_missing_source_that_no_rule_makes_is_refused(example):
    config = example / "config.yaml"
    config.write_text(config.read_text().replace("points.csv", "pionts.csv"))
    assert "pionts.csv does not exist" in snakemake_in(example, "-n", check=False)


@pytest.mark.slow
def test_the_example_makes_a_source_and_uses_weights_a_table_and_shards(example):
    output = snakemake_in(example, env={"EVERYRANK_BRIEF": "1"})
    assert re.search(r"^\[1/10\] measure$", output, re.MULTILINE), output
    assert "checks passed" in output
    assert "input:" not in output
    notes = (example / "results/notes.txt").read_text()
    assert re.fullmatch(r"160 samples, 133 weights, accuracy (0\.[89]\d*|1\.0)\n", notes)
    assert "Nothing to be done" in snakemake_in(example)
    config = example / "config.yaml"
    config.write_text(config.read_text().replace("0.01", "0.02"))
    planned = set(re.findall(r"rule (\S+):", snakemake_in(example, "-n")))
    assert {"study_train_classifier", "notes"} < planned
    snakemake_in(example, "--delete-all-output")
    assert (example / "results/study/data/points/train/manifest.json").exists()
    assert (example / "results/study/runs/classifier/default/model.safetensors").exists()


def test_a_new_folder_copies_no_rules_and_takes_the_users_own(tmp_path):
    main(["init", str(tmp_path)])
    assert not [*tmp_path.rglob("*.smk"), *tmp_path.glob("scripts")]
    with (tmp_path / "Snakefile").open("a") as snakefile:
        snakefile.write('rule mine:\n    input: pipeline.weights("mlp")\n    shell: "true"\n')
    planned = set(re.findall(r"rule (\S+):", snakemake_in(tmp_path, "-n", "mine")))
    assert planned == {"shard_rows", "audit_rows", "train_mlp", "link_weights", "mine"}
