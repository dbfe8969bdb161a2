"""A result counts only while its settings, data, code and files are those of the study."""

import shutil
import sys

import pytest
from helpers import ROOT, flip_byte, killed_after, run, train_here

import everyrank
from everyrank import load_model, load_study, load_tables
from everyrank.cli import main
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.jobs import shard_dataset
from everyrank.study.state import StudyState
from everyrank.utils import import_graph
from everyrank.utils.errors import DataError, StudyError
from everyrank.utils.import_graph import code_digests

FILES = {
    "study.yaml": """
datasets:
  rows: {kind: table, source: rows.csv}
experiments:
  e: {task: "task.py:Mine", dataset: rows, steps: 6, checkpoint_every: 2, inputs: [weights.txt],
      optimizer: {lr: 0.01}}
""",
    "rows.csv": "a,b,label\n" + "".join(f"{n}.5,{n % 7},{n % 2}\n" for n in range(20)),
    "weights.txt": "1",
    "task.py": """
from torch.nn.functional import cross_entropy
from everyrank import Task
from stale_models import net

class Mine(Task):
    def build_model(self):
        return net.build()

    def loss(self, model, batch):
        return cross_entropy(model(batch["features"]), batch["label"], reduction="sum")
""",
    "stale_models/__init__.py": "",
    "stale_models/net.py": """
from torch import nn
from . import layers

def build():
    import stale_config
    return nn.Linear(2, 2, bias=stale_config.BIAS and layers.BIAS)
""",
    "stale_models/layers.py": "BIAS = True\n",
    "stale_models/unused.py": "SIZE = 1\n",
    "stale_config.py": "BIAS = True\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    shard_dataset(study(), "rows")
    return tmp_path


def study():
    return load_study("study.yaml")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def current():
    return StudyState(study()).result(study().run("e"))


CHANGES = [
    ("study.yaml", "0.01", "0.02", "optimizer.lr: 0.01 then, 0.02 now"),
    ("task.py", "net.build()", "net.build().train()", "the code of task.py"),
    ("stale_config.py", "True", "1", "the code of stale_config.py"),
    ("stale_models/layers.py", "True", "1", "the code of stale_models/layers.py"),
    ("weights.txt", "1", "2", "the input weights.txt"),
]


@pytest.mark.parametrize(("file", "old", "new", "named"), CHANGES)
def test_a_change_outdates_a_result_until_it_is_undone_or_kept(folder, file, old, new, named):
    trained = train_here(study())
    edit(folder / file, old, new)
    assert current() is None
    (folder / file).write_text(FILES[file])
    assert current()["kept"] == []
    edit(folder / file, old, new)
    assert main(["keep", "study.yaml"]) == 0
    assert current()["kept"][0]["changes"] == [named]
    assert train_here(study())["metrics"] == trained["metrics"]
    edit(folder / "study.yaml", "steps: 6", "steps: 7")
    assert current() is None, "keeping covers that one change"


def test_a_kept_checkpoint_is_carried_on_and_the_report_says_so(folder):
    with killed_after(4):
        train_here(study())
    edit(folder / "stale_config.py", "True", "1")
    with killed_after(2):  # As when the user reads the notice and presses Ctrl-C.
        train_here(study())
    main(["keep", "study.yaml", "--only", "e"])
    assert train_here(study())["resumed_from_step"] == 4
    write_report(StudyResults.gather(study()))
    assert load_tables()["runs"]["kept"].tolist() == ["the code of stale_config.py"]
    assert "in spite of the code of stale_config.py" in (folder / "results/report.html").read_text()
    assert train_here(study(), force=True)["kept"] == []


def test_of_two_equally_close_runs_the_newer_is_kept(folder):
    train_here(study())
    edit(folder / "stale_config.py", "True", "1")
    with killed_after(4):
        train_here(study())
    edit(folder / "stale_config.py", "1", "2")
    main(["keep", "study.yaml"])
    assert current() is None
    assert train_here(study())["resumed_from_step"] == 4


def test_a_run_whose_export_failed_is_kept_and_outlives_a_trial(folder):
    (folder / "task.py").write_text(FILES["task.py"] + "\n    export = None\n")
    with pytest.raises(TypeError):
        train_here(study())
    (folder / "task.py").write_text(FILES["task.py"])
    train_here(load_study("study.yaml", overrides={"experiments": {"e": {"steps": 1, "seed": 1}}}))
    main(["keep", "study.yaml"])
    assert train_here(study())["resumed_from_step"] == 6


def test_a_kept_result_outlives_a_trial_and_is_really_trained_on_other_ranks(folder):
    kept = train_here(study())
    edit(folder / "stale_config.py", "True", "1")
    main(["keep", "study.yaml"])
    shutil.copytree("results", "spare")
    assert train_here(changed(world_size=2))["resumed_from_step"] == 0
    shutil.rmtree("results")
    shutil.move("spare", "results")
    train_here(changed(steps=2))
    assert train_here(study())["time"] == kept["time"]


def test_a_checkpoint_that_cannot_resume_is_not_offered(folder, capsys):
    with killed_after(2):
        train_here(study())
    edit(folder / "study.yaml", "steps: 6", "steps: 6, seed: 7")
    main(["keep", "study.yaml"])
    assert "Nothing to keep" in capsys.readouterr().out


def test_a_package_counts_whole_where_modules_are_imported_by_name(folder):
    edit(folder / "task.py", "from everyrank", "import importlib\nfrom everyrank")
    edit(folder / "study.yaml", "weights.txt", "stale_models")
    train_here(study())
    (folder / "stale_models/__pycache__").mkdir(exist_ok=True)
    (folder / "stale_models/__pycache__/new.pyc").touch()
    assert current() is not None
    assert "stale_models/unused.py" in current()["code"]


def test_other_data_cannot_be_kept_and_the_same_data_in_other_shards_need_not_be(folder):
    train_here(study())
    edit(folder / "study.yaml", "rows.csv}", "rows.csv, shard_samples: 3}")
    assert current() is None
    shard_dataset(study(), "rows")
    assert train_here(study())["resumed_from_step"] == 6
    edit(folder / "rows.csv", "19.5,5,1\n", "")
    edit(folder / "study.yaml", "0.01", "0.02")
    main(["keep", "study.yaml"])
    shard_dataset(study(), "rows")
    assert current() is None


def test_comments_formatting_and_unused_modules_change_nothing(folder):
    train_here(study())
    edit(folder / "task.py", "class Mine(Task):", "# Mine.\nclass Mine( Task ):\n    'A note.'\n")
    edit(folder / "task.py", '"sum"', "'sum',\n        ")
    edit(folder / "stale_models/unused.py", "1", "2")
    assert current() is not None


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: flip_byte(path, -1)])
def test_a_result_without_its_weights_is_no_result(folder, harm):
    train_here(study())
    harm(folder / "results/runs/e/default/model.safetensors")
    assert current() is None


def test_in_a_checkout_a_tasks_own_modules_count(tmp_path, monkeypatch):
    package = shutil.copytree(import_graph.PACKAGE, tmp_path / "everyrank")
    monkeypatch.setattr(import_graph, "PACKAGE", package)
    monkeypatch.setattr(import_graph, "_in_everyrank", import_graph._in_everyrank.__wrapped__)
    runs = load_study(ROOT / "config/quickstart.yaml").runs
    cnn_and_piano = [runs[0].settings.code(), runs[-1].settings.code()]

    def changed_by(file):
        before = [code_digests(*code) for code in cnn_and_piano]
        (package / file).write_text((package / file).read_text() + "edited = True\n")
        return [code_digests(*code) != old for code, old in zip(cnn_and_piano, before, strict=True)]

    assert changed_by("tasks/cnn/model.py") == [True, False]
    assert changed_by("data/sources/midi/tokens.py") == [False, True]
    assert changed_by("core/order.py") == changed_by("report/plots.py") == [False, False]
    monkeypatch.setattr(import_graph, "IS_WHEEL", True)
    assert changed_by("tasks/cnn/model.py") == [False, False]
    with pytest.raises(StudyError, match="is not a module of everyrank"):
        code_digests("everyrank.checks.ledger")


def changed(**settings):
    return load_study("study.yaml", overrides={"experiments": {"e": settings}})


HARMLESS = {
    "checkpoint_every": 1,
    "keep_checkpoints": 1,
    "parity_steps": 1,
    "check_repeatable": False,
    "share_gpus": True,
    "init_partial": True,
    "workers": 1,
    "cache_mb": 0,
    "stall_timeout": 9,
    "resources": {"memory_mb": 9},
}


def test_a_key_that_cannot_change_the_result_reruns_nothing(folder):
    weights = train_here(study())["weights_sha256"]
    for key, value in HARMLESS.items():
        assert StudyState(changed(**{key: value})).result(changed(**{key: value}).run("e")), key
    assert train_here(changed(**HARMLESS), force=True)["weights_sha256"] == weights


def test_an_optimizer_key_counts_only_where_it_is_read(folder):
    def config(**settings):
        return StudyState(changed(**settings)).config(changed(**settings).run("e")).digest

    assert config(task="mlp") == config(task="mlp", optimizer={"momentum": 0.5})
    assert config() != config(optimizer={"momentum": 0.5}), "a custom optimizer may read it"
    sgd = [config(task="mlp", optimizer={"name": "sgd", "momentum": m}) for m in (0, 0.5)]
    assert sgd[0] != sgd[1]


def test_keep_does_not_make_a_short_run_the_long_one(folder, capsys):
    train_here(study())
    edit(folder / "study.yaml", "steps: 6", "steps: 60")
    main(["keep", "study.yaml"])
    assert "cannot keep a result of another length" in capsys.readouterr().out
    assert current() is None


@pytest.mark.parametrize("name", ["best/model.safetensors", "ema/model.safetensors"])
@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: flip_byte(path, -1)])
def test_every_exported_file_is_checked_and_comes_back_without_training(folder, name, harm):
    edit(folder / "study.yaml", "steps: 6", "steps: 6, ema: 0.5, keep_best: true")
    first = train_here(study())
    path = study().run("e").folder / name
    exported = path.read_bytes()
    harm(path)
    assert current() is None
    with pytest.raises(DataError, match="Restore it"):
        load_model(path.parent)
    again = train_here(study())  # From the store, or if that is harmed too, from a checkpoint.
    assert again == first or again["resumed_from_step"] == 6
    assert path.read_bytes() == exported


def test_a_settings_class_may_derive_from_experiment_indirectly(folder):
    (folder / "lab_base.py").write_text(
        "import everyrank\nclass Lab(everyrank.Experiment):\n    implementation = 'task.py:Mine'\n"
    )
    (folder / "mine.py").write_text("from lab_base import Lab\nclass Mine(Lab):\n    size: int = 1")
    assert train_here(changed(task="mine.py:Mine", size=2))["settings"]["size"] == 2


def test_the_version_names_the_commit_and_goes_into_the_record(folder):
    commit = run("git", "rev-parse", "--short", "HEAD", cwd=ROOT, check=False)
    assert ("unknown" if commit.returncode else commit.stdout.strip()) in everyrank.__version__
    assert train_here(study())["environment"]["everyrank"] == everyrank.__version__
