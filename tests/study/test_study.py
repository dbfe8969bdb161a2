"""Study files: what is accepted, what is refused and how, and what reruns."""

import sys

import pytest
from helpers import ROOT, run, write_idx, write_study

from everyrank import load_study
from everyrank.study.document import parse_value
from everyrank.study.state import StudyState
from everyrank.utils.errors import StudyError

STUDY = """\
datasets:
  digits: {kind: images, source: mnist-5k}
  rows: {kind: table, source: demo-table}
  songs: {kind: midi, source: bach-chorales}
experiments:
  cnn:
    task: cnn
    dataset: digits
    optimizer: {lr: 1e-3}
"""


def load(folder, content):
    path = folder / "study.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_study(path)


def test_defaults_are_per_task_and_merge_with_what_is_given(tmp_path):
    settings = load(tmp_path, STUDY.replace("1e-3", "5e-2")).run("cnn").settings
    assert (settings.optimizer.lr, settings.optimizer.weight_decay) == (0.05, 1e-4)
    assert (settings.global_batch, settings.micro_batch, settings.epochs) == (256, 64, 5)
    assert (settings.seed, settings.strategy) == (42, "exact")


@pytest.mark.parametrize(
    "content",
    [
        STUDY.encode("utf-8-sig"),
        STUDY.encode("utf-16"),
        STUDY.replace("\n", "\r\n"),
        STUDY.replace("1e-3", "'0.001'").rstrip(),
        f"---\n# caf\xe9\n{STUDY}    seed: 042\n",
        STUDY.replace("    task: cnn\n", "    <<: {task: cnn, dataset: rows}\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content).runs == load(tmp_path, STUDY).runs


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("010", 10),
        ("no", "no"),
        (",", ","),
        ("2024-07-26", "2024-07-26"),
        ("{2: [true]}", {"2": [True]}),
        ("", None),
    ],
)
def test_a_value_is_read_as_yaml_1_2_has_it(text, value):
    assert repr(parse_value(text)) == repr(value)


def test_a_tilde_and_spaces_in_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_idx(tmp_path / "my images")
    study = load(tmp_path, "results: ~/my results\n" + STUDY.replace("mnist-5k", "~/my images"))
    assert study.layout.root == tmp_path / "my results"
    assert study.datasets["digits"].origin == tmp_path / "my images"


def added(line):
    return STUDY + f"    {line}\n"


def piano(line):
    return STUDY + f"  piano: {{task: piano, dataset: songs, {line}}}\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (added("epoch: 3"), "line 10: experiments.cnn.epoch: unknown key; did you mean 'epochs'"),
        (STUDY.replace("lr:", "weight_dcay:"), "line 9: .*did you mean 'weight_decay'"),
        (STUDY.replace("experiments", "experimnts"), "line 5: .*did you mean 'experiments'"),
        (added("model: {dropuot: 1}"), "did you mean 'dropout'"),
        (added("epochs: many"), "line 10: .*valid integer.*'many'"),
        (added("seed:"), "line 10: .*has no value"),
        (added("epochs: true"), "should be a number"),
        (added("epochs: 2.5"), "valid integer"),
        (added("world_size: 0"), "world_size: should be greater"),
        (added("task: mlp"), "line 10: the key 'task' is given twice .*line 7"),
        (STUDY + "\tseed: 1\n", "line 10: has a tab"),
        (added("seed: !!python/object/apply:os.getpid []"), "line 10: could not determine"),
        (STUDY.replace("mnist-5k", "mnist5k"), "line 2: .*does not exist.*did you mean 'mnist-5k'"),
        (STUDY.replace("mnist-5k", "demo-table"), "set kind: table"),
        (STUDY.replace("mnist-5k", "."), "overlap"),
        (STUDY.replace("mnist-5k", "'https://example.org/a.zip'"), "needs its checksum"),
        (STUDY.replace("mnist-5k", "mnist-5k, split: {train: 0.8, test: 0.3}"), "add up to 1.1"),
        (STUDY.replace("images", "image"), "did you mean 'images'"),
        (STUDY.replace("task: cnn", "task: cnm"), "did you mean 'cnn'"),
        (STUDY.replace("task: cnn", "task: gone.py:Task"), "gone.py: No such file"),
        (STUDY.replace("    task: cnn\n", ""), "task: is required"),
        (STUDY.replace("dataset: digits", "dataset: digit"), "did you mean 'digits'"),
        (STUDY.replace("dataset: digits", "dataset: rows"), "cnn trains on images"),
        (STUDY.replace("  cnn:", "  report:"), "own rules use this name"),
        (STUDY.replace("  cnn:", "  ../up:"), "a name takes"),
        (added("epochs: 1\n    steps: 2"), "either epochs or steps"),
        (added("tensor_parallel: 2"), "cnn has no tensor-parallel plan"),
        (added("resume_from: nowhere"), "is not a checkpoint"),
        (added("inputs: [nowhere.json]"), "nowhere.json does not exist"),
        (added("init_from: cnn"), "would start from itself"),
        (added("sweep: {optimizer.rl: [1]}"), "did you mean 'lr'"),
        (added("sweep: {seed: 1}"), "a list of values"),
        (added("sweep: {seed: [1, 1]}"), "comes up twice"),
        (piano("tensor_parallel: 3"), r"model.heads \(4\) a multiple of tensor_parallel"),
        (piano("tensor_parallel: 2, world_size: 3"), r"world_size \(3\) a multiple"),
        (piano("model: {heads: 5}"), "multiple of twice the heads"),
        (piano("model: {attention: flash_attention_2}"), "needs device cuda"),
        ("", "holds no keys"),
    ],
)
def test_a_bad_study_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(StudyError, match=message):
        load(tmp_path, content)


def test_all_problems_come_in_one_message(tmp_path):
    with pytest.raises(StudyError, match=r"(?s)sorce.*epoch"):
        load(tmp_path, added("epoch: 3").replace("source: demo", "sorce: demo"))


def test_training_on_existing_shards_asks_for_repack(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/shard_0.tar.zst").touch()
    datasets = {"d": {"kind": "meshes", "source": tmp_path / "s"}}
    experiments = {"e": {"task": f"{ROOT}/examples/mesh_task.py:MeshTask", "dataset": "d"}}
    with pytest.raises(StudyError, match="add repack: true"):
        load_study(write_study(tmp_path, datasets, experiments))


def test_a_sweep_crosses_values_and_growing_it_changes_no_run(tmp_path):
    def runs(seeds):
        study = load(tmp_path, added(f"sweep: {{seed: {seeds}, optimizer.lr: [1e-3, 0.5]}}"))
        return {
            r.name: (r.settings.seed, r.settings.optimizer.lr, StudyState(study).config(r).digest)
            for r in study.runs
        }

    before, after = runs([1]), runs([1, 2])
    assert before["optimizer.lr-0.5__seed-1"][:2] == (1, 0.5)
    assert len(after) == 4
    assert before.items() <= after.items()


@pytest.mark.parametrize(
    ("line", "reruns", "resumes"),
    [
        ("seed: 1", True, False),
        ("epochs: 6", True, False),
        ("world_size: 3", True, True),
        ("checkpoint_every: 7", False, True),
        ("stall_timeout: 5", False, True),
    ],
)
def test_which_settings_rerun_and_which_resume(tmp_path, line, reruns, resumes):
    studies = load(tmp_path, STUDY), load(tmp_path, added(line))
    recipes = [StudyState(study).config(study.run("cnn")) for study in studies]
    assert (recipes[0].digest != recipes[1].digest) == reruns
    assert (recipes[0].resume_digest == recipes[1].resume_digest) == resumes


def test_planning_imports_no_heavy_library():
    code = "import sys, everyrank.workflow.planner; everyrank.load_study('config/study.yaml');"
    code += "print({'torch', 'pandas', 'scipy'} & set(sys.modules))"
    assert run(sys.executable, "-c", code, cwd=ROOT).stdout.strip() == "set()"


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_studies_are_valid(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    below = ["config/study.yaml"] if path.stem == "rehearsal" else []
    assert load_study(*below, path, will_be_made=lambda source: "data" in source.parts).runs
