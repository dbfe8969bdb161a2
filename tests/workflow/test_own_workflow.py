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
    assert re.search(r"Missing input(?s:.*)pionts.csv", snakemake_in(example, "-n", check=False))


@pytest.fixture(params=["oldest", "newest"])
def each_snakemake(request, tmp_path, monkeypatch):
    """constraints.txt has the newest that pyproject.toml allows."""
    if request.param == "oldest":
        (oldest,) = re.findall(r'"snakemake>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "old"]
        run(*pip, f"snakemake=={oldest}", "appdirs", "reretry")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))
        assert snakemake_in(tmp_path, "--version").startswith(oldest)


@pytest.mark.slow
def test_the_example_makes_a_source_and_uses_weights_a_table_and_shards(example, each_snakemake):
    assert "checks passed" in snakemake_in(example)
    notes = (example / "results/notes.txt").read_text()
    assert re.fullmatch(r"160 samples, 133 weights, accuracy (0\.[89]\d*|1\.0)\n", notes)
    assert "Nothing to be done" in snakemake_in(example)
    snakefile = example / "Snakefile"
    snakefile.write_text(snakefile.read_text().replace("range(200)", "range(100)"))
    snakemake_in(example)
    assert (example / "results/notes.txt").read_text().startswith("80 samples")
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


def test_a_snakefile_that_only_includes_ours_runs_the_whole_study(tmp_path):
    main(["init", str(tmp_path)])
    (tmp_path / "Snakefile").write_text("import everyrank\ninclude: everyrank.SNAKEFILE\n")
    assert "rule train_piano" in snakemake_in(tmp_path, "-n")
    assert "rule train_piano" not in snakemake_in(tmp_path, "-n", "mlp")
