"""Real Snakemake on a small study: what it makes, what it reruns, and how it fails."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
from filelock import FileLock
from helpers import ROOT, flip_byte, run, snakemake, snakemake_command, write_study
from PIL import Image

from everyrank import load_study, load_tables
from everyrank.report.closing import closing_lines
from everyrank.report.study_results import StudyResults
from everyrank.report.table_names import TABLES
from everyrank.utils.storage import sha256_of

pytestmark = pytest.mark.slow
ALONE = {"audit": {"world_size": 1, "workers": 0}}
HOSTILE = "=cmd<img src=x>$(touch ran)$x$"
REPORTING = {"publish_results", "report", "verify", "all"}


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
    return shutil.copytree(finished.parent, tmp_path / "copy", symlinks=True) / finished.name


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
    assert "starting at step 0: this is a rerun" in output
    assert "rule train_cnn" not in output


def test_what_is_current_does_not_depend_on_snakemakes_own_records(study):
    shutil.rmtree(study.with_name(".snakemake"))
    shutil.rmtree(study.parent / "my results/stamps")
    assert not re.findall(r"rule (?:train|shard|audit)_", snakemake(study).stdout)
    shutil.rmtree(study.with_name(".snakemake"))
    edit(study, '"epochs": 8', '"epochs": 8, "optimizer": {"lr": 0.5}')
    assert planned(study) == {"train_my-own", *REPORTING}
    (study.parent / "pictures/plain/1.png").unlink()
    assert {"shard_pictures", "audit_pictures", "train_cnn"} < planned(study)


def test_a_dry_run_writes_nothing_even_while_a_run_is_moved_aside(study):
    results = study.parent / "my results"

    def listing():
        return {path: path.stat().st_mtime_ns for path in results.rglob("*")}

    aside = (results / "store/runs/my-own").rename(study.with_name("aside"))
    before = listing()
    assert planned(study) == {"train_my-own", *REPORTING}
    assert listing() == before
    aside.rename(results / "store/runs/my-own")
    assert "Nothing to be done" in snakemake(study).stdout


def test_a_typo_fails_loudly_and_undoing_it_trains_nothing(study):
    edit(study.with_name("mesh_task.py"), "nn.ReLU()", "nn.RelU()")
    done = snakemake(study, check=False)
    last_lines = done.stdout.rpartition("Report: ")[2]
    assert "The pipeline FAILED. Not done: " in last_lines
    assert "checks passed" not in done.stdout
    assert 'class="verdict good"' not in (study.parent / "my results/report.html").read_text()
    edit(study.with_name("mesh_task.py"), "nn.RelU()", "nn.ReLU()")
    output = snakemake(study).stdout
    assert "rule train_" not in output
    assert "checks passed" in output


def test_the_command_that_it_prints_keeps_a_changed_run(study):
    edit(study.with_name("mesh_task.py"), "1e-6", "1e-7")
    overrides = ["--config", "experiments={my-own: {stall_timeout: 99, seed: 42, epochs: 8}}"]
    output = snakemake(study, "-n", *overrides).stdout
    assert "trained again, as these have changed:\n  - the code of mesh_task.py\n" in output
    (command,) = re.findall(r"^  (everyrank keep .*)", output, re.MULTILINE)
    run(sys.executable, "-m", *shlex.split(command), cwd=study.parent)
    assert planned(study, *overrides) == REPORTING


@pytest.mark.long
def test_two_studies_in_one_results_folder_have_their_own_copies(study):
    other = study.with_name("other.yaml")
    datasets = {"rows": {"kind": "table", "source": "demo-table"}}
    other.write_text(json.dumps({"results": "my results", "datasets": datasets}))
    snakemake(other, "shard_rows")
    (copy,) = set(re.findall(r"'(my results/\S+study.json)'", snakemake(study, "-npF").stdout))
    assert json.loads((study.parent / copy).read_text()) == json.loads(study.read_text())
    assert planned(study) == REPORTING, "the report there is now the other study's"


@pytest.mark.long
def test_editing_a_task_during_a_sweep_is_mended_by_the_same_command(tmp_path):
    task = tmp_path / "task.py"
    edits_itself = (
        "    def export(self, weights, folder):\n        super().export(weights, folder)\n"
    )
    edits_itself += "        path = Path(__file__)\n"
    edits_itself += (
        "        path.write_text(path.read_text().replace('STATE = ' + '0', 'STATE = 1'))\n"
    )
    task.write_text(
        (ROOT / "tests/support/faulty_task.py").read_text() + edits_itself + "STATE = 0\n"
    )
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}} | ALONE}
    experiment = {"task": "task.py:Faulty", "dataset": "rows", "sweep": {"seed": [1, 2]}}
    study = write_study(tmp_path, datasets, {"e": experiment | {"threads": 2}})
    assert "run the same command again" in snakemake(study, check=False).stdout
    assert snakemake(study).stdout.count("starting at step 0") == 1


def test_editing_a_tasks_code_reruns_it(study):
    edit(study.with_name("mesh_task.py"), "nn.ReLU()", "nn.GELU()")
    assert planned(study) == {"train_my-own", *REPORTING}


def test_a_longer_sweep_runs_only_the_new_value(study):
    edit(study, '"auto"]', '"auto", 3]')
    assert re.findall(r"wildcards: .*run=(.*),", snakemake(study, "-n").stdout) == ["world_size-3"]


def test_snakemakes_own_graph_and_report_work(study):
    assert 'label = "train_cnn' in snakemake(study, "--dag", "dot").stdout
    snakemake(study, "--report", "theirs.zip")
    assert study.with_name("theirs.zip").stat().st_size > 0


def test_a_new_source_file_reshards(study):
    add_picture(study.parent, 21)
    assert planned(study) == {"shard_pictures", "audit_pictures", "train_cnn", *REPORTING}
    by_hand = [sys.executable, ROOT / "scripts/train.py", study, "cnn", "world_size-1"]
    assert "Shard it again" in run(*by_hand, cwd=study.parent, check=False).stdout


def test_a_new_audit_reruns_only_that_and_a_deleted_run_is_shown_again(study):
    edit(study, '"workers": 0', '"workers": 1')
    assert planned(study) == {"audit_shapes", *REPORTING}
    edit(study, '"workers": 1', '"workers": 0')
    shutil.rmtree(folder := study.parent / "my results/runs/cnn/world_size-1")
    assert "rule train_" not in snakemake(study).stdout
    assert (folder / "model.safetensors").exists()


def test_damaged_weights_come_back_from_the_checkpoint(study):
    for weights in (study.parent / "my results").glob("**/my-own/**/model.safetensors"):
        weights.unlink()
    output = snakemake(study).stdout
    assert (output.count("rule train_"), output.count("resuming from step")) == (1, 1)
    assert "checks passed" in output


def test_a_finished_change_that_is_undone_trains_nothing_and_is_then_cleaned(study):
    weights = study.parent / "my results/runs/my-own/default/model.safetensors"
    first = weights.read_bytes()
    edit(study, '"epochs": 8', '"epochs": 1')
    snakemake(study, "my-own")
    assert weights.read_bytes() != first
    edit(study, '"epochs": 1', '"epochs": 8')
    assert "rule train_" not in snakemake(study).stdout
    assert weights.read_bytes() == first
    cleaned = run(
        sys.executable, "-m", "everyrank", "clean", "my results", "--yes", cwd=study.parent
    )
    assert cleaned.stdout.count("store/runs/my-own/default/") == cleaned.stdout.count("store/") == 1
    assert "Nothing to be done" in snakemake(study).stdout


def test_a_second_pipeline_in_the_folder_is_refused_but_a_dry_run_is_not(study):
    with FileLock(study.parent / "my results/.lock"):
        assert "another pipeline is running" in snakemake(study, check=False).stdout
        assert planned(study) == set()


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
    output = run(*snakemake_command(None, "-np"), cwd=tmp_path).stdout
    assert all(f"rule train_{name}:" in output for name in ("cnn", "mlp", "piano"))
    assert re.search(r"torchrun .*--nproc-per-node 2 \S*scripts/train.py \S+ cnn ", output)


def faulty_study(folder, faults):
    datasets = {"rows": {"kind": "table", "source": "demo-table", "split": {"train": 1}} | ALONE}
    experiment = {
        "task": f"{ROOT}/tests/support/faulty_task.py:Faulty",
        "dataset": "rows",
        "world_size": 2,
    }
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
    assert "1 of 7 checks failed" in (tmp_path / "results/report.html").read_text()


def test_a_ranks_own_error_reaches_the_terminal_and_the_tables_mark_the_run(tmp_path):
    done = snakemake(faulty_study(tmp_path, ["raise,1,2", ",,"]), "--keep-going", check=False)
    assert done.returncode != 0
    assert re.search(r"rank 1: Traceback(?s:.*)ValueError: the model's own complaint", done.stdout)
    assert load_tables(tmp_path / "results")["runs"]["status"].tolist() == ["failed", "finished"]
    assert "The study is incomplete" in (tmp_path / "results/report.html").read_text()


def test_two_hashes_where_one_belongs_fail_the_gate(study):
    path = study.parent / "my results/runs/cnn/world_size-1/result.json"
    flip_byte(weights := path.with_name("model.safetensors"), -1)
    path.write_text(
        path.read_text().replace(json.loads(path.read_text())["weights_sha256"], sha256_of(weights))
    )
    done = run(sys.executable, ROOT / "scripts/verify.py", study, cwd=study.parent, check=False)
    assert done.returncode == 1
    assert "same_bits: 2 different hashes at world sizes 1, 2" in done.stdout


def test_one_world_size_twice_is_not_counted_as_the_same_bits(study, monkeypatch):
    monkeypatch.chdir(study.parent)
    before = closing_lines(StudyResults.gather(load_study(study)))
    path = study.parent / "my results/runs/cnn/world_size-auto/result.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"world_size": 1, "world_sizes": [1]})
    )
    results = StudyResults.gather(load_study(study))
    assert [c["applies"] for c in results.checks() if c["check"] == "same_bits"] == [False]
    assert "16 of 16 checks passed; 2 more had nothing" in before
    assert "15 of 15 checks passed; 3 more had nothing" in closing_lines(results)


@pytest.mark.long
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
