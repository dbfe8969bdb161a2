"""Real Snakemake on a small study: what it makes, what it reruns, and how it fails."""

import json
import os
import re
import shutil
import sys

import pytest
from helpers import ROOT, flip_byte, run, snakemake, snakemake_command, write_study
from PIL import Image

from everyrank import load_tables
from everyrank.report.table_names import TABLES

ALONE = {"audit": {"world_size": 1, "workers": 0}}
HOSTILE = "=cmd<img src=x>$(touch ran)$x$"
REPORTING = {"report", "verify", "all"}


def add_picture(folder, number):
    path = folder / "pictures" / (HOSTILE, "plain")[number % 2] / f"{number}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), number).save(path)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline") / "my lab's 猫"
    for number in range(20):
        add_picture(folder, number)
    (folder / "pictures" / HOSTILE / "broken.png").write_text("broken")
    shutil.copy(ROOT / "examples/mesh_task.py", folder)
    datasets = {
        "pictures": {"kind": "images", "source": "pictures", "on_bad_file": "skip"},
        "shapes": {"kind": "meshes", "source": "demo-meshes"} | ALONE,
    }
    experiments = {
        "cnn": {"task": "cnn", "dataset": "pictures", "micro_batch": 8, "epochs": 2},
        "my-own": {"task": "mesh_task.py:MeshTask", "dataset": "shapes", "epochs": 8},
    }
    experiments["cnn"]["sweep"] = {"world_size": [1, "auto"]}
    study = folder / "study.yaml"
    study.write_text(
        json.dumps({"results": "my results", "datasets": datasets, "experiments": experiments})
    )
    (folder / "output").write_text(snakemake(study).stdout)
    return study


@pytest.fixture
def study(finished, tmp_path):
    """A copy of the finished study, to change freely."""
    return shutil.copytree(finished.parent, tmp_path / "copy") / finished.name


def planned(study, *arguments):
    output = snakemake(study, *arguments, "--dry-run").stdout
    return set(re.findall(r"^(?:local)?rule (\S+):", output, re.MULTILINE))


def edit(study, old, new):
    assert old in study.read_text()
    study.write_text(study.read_text().replace(old, new))


def tables_of(study):
    return load_tables(study.parent / "my results")


def test_tables_and_report_describe_the_study(finished):
    tables, output = tables_of(finished), (finished.parent / "output").read_text()
    assert set(tables) == set(TABLES)
    assert tables["datasets"].groupby("dataset")["samples"].sum().to_dict() == {
        "pictures": 20,
        "shapes": 200,
    }
    assert tables["audit"]["samples"].tolist() == [10, 10, 200]
    assert tables["runs"]["world_size"].tolist() == [1, 2, 1]
    assert tables["checks"]["passed"].all()
    assert "same_bits" in set(tables["checks"]["check"])
    own = tables["steps"].query("experiment == 'my-own'")["loss"]
    assert own.iloc[-1] < own.iloc[0]
    (weights,) = set(tables["runs"].query("experiment == 'cnn'")["weights_sha256"])
    last_lines = "\n".join(output.splitlines()[-8:])
    assert last_lines.count(weights) == 2
    assert "my results/report.html" in last_lines
    assert (finished.parent / "my results/report.html").read_text().count(weights) >= 2


def test_users_text_stays_text(finished):
    results = finished.parent / "my results"
    assert tables_of(finished)["rejected"]["file"].tolist() == [f"{HOSTILE}/broken.png"]
    assert ",'=cmd" in (results / "tables/rejected.csv").read_text()
    page = (results / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page
    assert not list(finished.parent.rglob("ran"))


def test_a_second_run_does_nothing_even_after_touching_files(study):
    for path in [
        study,
        study.with_name("mesh_task.py"),
        *study.parent.rglob("*.png"),
        *study.parent.rglob("*.zst"),
    ]:
        os.utime(path)
    assert "Nothing to be done" in snakemake(study).stdout


def test_a_changed_setting_reruns_that_experiment_alone(study):
    assert planned(study, "--config", "experiments={my-own: {seed: 1}}") == {
        "train_my-own",
        *REPORTING,
    }
    edit(study, '"epochs": 2', '"epochs": 3')
    assert planned(study) == {"train_cnn", *REPORTING}


def test_forcing_a_rule_trains_it_again_from_zero(study):
    assert planned(study, "--forcerun", "train_cnn") == {"train_cnn", *REPORTING}
    output = snakemake(study, "my-own", "--forcerun", "train_my-own").stdout
    assert "starting at step 0" in output
    assert "rule train_cnn" not in output


def test_editing_a_tasks_code_reruns_it(study):
    edit(study.with_name("mesh_task.py"), "nn.ReLU()", "nn.GELU()")
    assert planned(study) == {"train_my-own", *REPORTING}


def test_a_longer_sweep_runs_only_the_new_value(study):
    edit(study, '"auto"]', '"auto", 3]')
    assert re.findall(r"wildcards: .*run=(.*)", snakemake(study, "-n").stdout) == ["world_size-3"]


def test_snakemakes_own_graph_and_report_work(study):
    assert 'label = "train_cnn' in snakemake(study, "--dag", "dot").stdout
    snakemake(study, "--report", "theirs.zip")
    assert study.with_name("theirs.zip").stat().st_size > 0


def test_a_new_source_file_reshards(study):
    add_picture(study.parent, 21)
    assert planned(study) == {"shard_pictures", "audit_pictures", "train_cnn", *REPORTING}
    by_hand = [sys.executable, ROOT / "scripts/train.py", study, "cnn", "world_size-1"]
    assert "Shard it again" in run(*by_hand, cwd=study.parent, check=False).stdout


def test_a_new_audit_or_a_deleted_run_reruns_only_that(study):
    edit(study, '"workers": 0', '"workers": 1')
    shutil.rmtree(study.parent / "my results/runs/cnn/world_size-1")
    assert planned(study) == {"audit_shapes", "train_cnn", *REPORTING}


def test_a_shard_that_rots_fails_the_next_run_before_training(study):
    flip_byte(study.parent / "my results/data/shapes/test/shard_000000.tar.zst", 99)
    done = snakemake(study, "--forcerun", "train_my-own", check=False)
    assert done.returncode != 0
    assert "test/shard_000000.tar.zst: has changed bytes" in done.stdout
    assert "rule train_my-own" not in done.stdout
    assert set(tables_of(study)["checks"].query("not passed")["subject"]) == {"shapes"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"epochs"', '"epoch"', "did you mean 'epochs'"), ("demo-meshes", "gone", "does not exist")],
)
def test_a_bad_study_stops_before_any_job_without_a_traceback(study, old, new, message):
    edit(study, old, new)
    done = snakemake(study, check=False)
    assert done.returncode == 1
    assert message in done.stdout
    assert "Traceback" not in done.stdout
    assert "Building DAG" not in done.stdout


def test_without_a_study_it_plans_the_quickstart(tmp_path):
    output = run(*snakemake_command(None, "--dry-run"), cwd=tmp_path).stdout
    assert all(f"rule train_{name}:" in output for name in ("cnn", "mlp", "piano"))


def faulty_study(folder, faults):
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}} | ALONE}
    experiment = {"task": f"{ROOT}/tests/faulty_task.py:Faulty", "dataset": "rows", "world_size": 2}
    experiment |= {"micro_batch": 8, "sweep": {"model.fault": faults}}
    return write_study(folder, datasets, {"e": experiment})


def test_failed_checks_still_give_a_report_and_fail_the_pipeline(tmp_path):
    study = faulty_study(tmp_path, ["double,1,2"])
    for target in ("all", "e"):
        done = snakemake(study, target, check=False)
        assert done.returncode != 0
        assert "cannot be trusted" in done.stdout
    assert load_tables(tmp_path / "results")["checks"].query("not passed")["check"].tolist() == [
        "parity"
    ]
    assert "1 of 5 checks failed" in (tmp_path / "results/report.html").read_text()


def test_a_ranks_own_error_reaches_the_terminal_and_the_tables_mark_the_run(tmp_path):
    done = snakemake(faulty_study(tmp_path, ["raise,1,2", ",,"]), "--keep-going", check=False)
    assert done.returncode != 0
    assert re.search(r"rank 1: Traceback(?s:.*)ValueError: the model's own complaint", done.stdout)
    assert load_tables(tmp_path / "results")["runs"]["status"].tolist() == ["failed", "finished"]
    assert "The study is incomplete" in (tmp_path / "results/report.html").read_text()


def test_two_hashes_where_one_belongs_fail_the_gate(study):
    path = study.parent / "my results/runs/cnn/world_size-1/result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_sha256": "0" * 64}))
    done = run(sys.executable, ROOT / "scripts/verify.py", study, cwd=study.parent, check=False)
    assert done.returncode == 1
    assert "same_bits: 2 different hashes at world sizes 1, 2" in done.stdout


def test_the_scripts_run_by_hand(tmp_path):
    datasets = {"rows": {"kind": "table", "source": "demo-table"}}
    study = write_study(
        tmp_path, datasets, {"mlp": {"task": "mlp", "dataset": "rows", "tensor_parallel": 2}}
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run(sys.executable, ROOT / "scripts/shard.py", study, "rows")
    assert "16 samples" in run(sys.executable, ROOT / "scripts/audit.py", study, "rows").stdout
    run(*torchrun, ROOT / "scripts/train.py", study, "mlp")
    run(sys.executable, ROOT / "scripts/report.py", study)
    run(sys.executable, ROOT / "scripts/verify.py", study)
    shapes = load_tables(tmp_path / "results")["parameters"].query("name == 'widen.weight'")
    assert shapes["local_shape"].tolist() == ["[16, 16]"] * 2
    done = run(sys.executable, ROOT / "scripts/shard.py", study, "row", check=False)
    assert done.stdout == "error: the study has no dataset 'row'. Choose from: rows\n"
