"""Finished work stays in the store, and what a results folder shows is never stale."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import ROOT, files_in, flip_byte, killed_after, train_here

from everyrank import load_model, load_study
from everyrank.cli import main
from everyrank.study import jobs, store
from everyrank.study.keys import Keys
from everyrank.study.state import StudyState
from everyrank.train.checkpoint.store import CheckpointStore
from everyrank.utils.findings import findings_of

RUN = Path("results/runs/e/default")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("a/north.csv")
    return tmp_path


def write_rows(name, count=40, before=""):
    rows = (f"{n * 37 % 41 / 9},{n % 7},{n * n % 3 % 2},who{n}\n" for n in range(count))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("u,v,label,who\n" + before + "".join(rows))


def study(source="a", experiments=None, file="study.yaml", **settings):
    table = {"kind": "table", "source": source, "on_bad_file": "skip", "split": {"group_by": "who"}}
    mlp = {"task": "mlp", "dataset": "d", "steps": 4, "global_batch": 8, "checkpoint_every": 2}
    document = {"datasets": {"d": table}, "experiments": {"e": mlp | settings}}
    document["experiments"] |= {name: mlp | own for name, own in (experiments or {}).items()}
    Path(file).write_text(json.dumps(document))
    jobs.shard_dataset(loaded := load_study(file), "d", force=False)
    return loaded


def stored_weights():
    return {path.read_bytes() for path in Path("results/store/runs").rglob("model.safetensors")}


def shown_weights():
    return (RUN / "model.safetensors").read_bytes()


def named_rows():
    """Return, for each prediction, the person whom it names and the one in its file and row."""
    found = []
    for line in csv.DictReader((RUN / "test_predictions.csv").read_text().splitlines()):
        rows = list(csv.DictReader(next(Path("a").iterdir()).read_text().splitlines()))
        found.append((line["group"], rows[int(line["row"]) - 1]["who"]))
    assert found
    return found


def test_a_second_study_with_the_same_names_loses_nothing_of_the_first():
    first = train_here(mine := study())
    weights = shown_weights()
    write_rows("b/south.csv", 30)
    train_here(study("b", file="other.yaml", seed=1))
    assert stored_weights() == {weights, shown_weights()} != {weights}
    assert StudyState(mine).result(mine.run("e")) is None
    main(["publish", "study.yaml"])
    assert (StudyState(mine).result(mine.run("e")), shown_weights()) == (first, weights)
    assert json.loads(Path("results/data/d/dataset.json").read_text())["found"] == 40


def test_a_copy_of_the_runs_holds_the_weights_and_a_stored_result_loads():
    train_here(study())
    (stored,) = Path("results/store/runs/e/default").iterdir()
    copy = shutil.copytree("results/runs", "copy", symlinks=True) / Path("e/default")
    expected = str(load_model(stored).state_dict())
    shutil.rmtree("results")
    assert str(load_model(copy).state_dict()) == expected


def test_a_file_system_without_hard_links_gets_copies():
    with patch.object(Path, "hardlink_to", side_effect=OSError("not supported")):
        train_here(study())
    assert stored_weights() == {shown_weights()}


def test_a_forced_rerun_with_other_weights_keeps_the_first():
    task = "from everyrank import Task\nimport torch\n"
    task += "class Unseeded(Task):\n"
    task += "    def loss(self, model, batch): return model(batch['features']).sum()\n"
    task += "    def build_model(self):\n        model = torch.nn.Linear(2, 1)\n"
    task += "        model.bias.data.fill_(len(open('count').read()))\n        return model\n"
    Path("task.py").write_text(task)
    for count in ("1", "22"):
        Path("count").write_text(count)
        train_here(study(task="task.py:Unseeded"), force=True)
    assert len(stored_weights()) == 2


def test_a_retry_of_a_forced_job_resumes_and_then_leaves_the_run_alone():
    train_here(mine := study())
    with killed_after(2):
        train_here(mine, force="request")
    result = train_here(mine, force="request")
    assert result["resumed_from_step"] == 2
    assert train_here(mine, force="request") == result


def test_equal_samples_from_other_rows_keep_the_weights_and_get_new_predictions():
    write_rows("a/north.csv", before="oops,1,1,bad\n" * 3)
    first = train_here(study())
    Path("a/north.csv").unlink()
    write_rows("a/clean.csv")
    mine = study()
    assert StudyState(mine).result(mine.run("e")) is None
    again = train_here(mine)
    assert (again["resumed_from_step"], again["weights_sha256"]) == (4, first["weights_sha256"])
    assert all(named == actual for named, actual in named_rows())


def test_without_a_checkpoint_such_a_run_is_taken_over_and_says_what_it_lacks():
    first = train_here(study())
    shutil.rmtree(RUN / "checkpoints")
    Path("a/north.csv").rename("a/clean.csv")
    again = train_here(mine := study())
    assert again["metrics"] == first["metrics"], "even the speed, so it did not run"
    assert "not_scored_again" in {finding["code"] for finding in findings_of(again)}
    assert not (RUN / "test_predictions.csv").exists()
    assert StudyState(mine).result(mine.run("e")) == again


def test_sharding_other_data_under_a_job_does_not_reach_it(monkeypatch):
    save, source = CheckpointStore.save, Path("a/north.csv").read_text()

    def save_and_reshard(*given):
        write_rows("a/north.csv", 20)
        study()
        save(*given)

    mine = study()
    monkeypatch.setattr(CheckpointStore, "save", save_and_reshard)
    result = train_here(mine)
    Path("a/north.csv").write_text(source)
    assert all(named == actual for named, actual in named_rows())
    assert StudyState(mine).result(mine.run("e")) == result


def test_two_shardings_at_once_write_once(capsys):
    mine = study()
    shards = files_in(Path("results/data/d/"))
    shutil.rmtree("results")
    capsys.readouterr()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: jobs.shard_dataset(mine, "d", force=False), range(2)))
    assert capsys.readouterr().out.count("40 found") == 1
    assert files_in(Path("results/data/d/")) == shards


def test_the_shard_command_mends_damaged_shards_and_leaves_whole_ones(capsys):
    study()
    main(["shard", "study.yaml", "d"])
    assert "is already sharded" in capsys.readouterr().out
    shards = files_in(Path("results/data/d/"))
    flip_byte(Path("results/data/d/test/shard_000000.tar.zst"), 20)
    main(["shard", "study.yaml", "d"])
    assert files_in(Path("results/data/d/")) == shards


def test_a_key_follows_what_the_run_is_made_from_and_nothing_else():
    def key(name="e", **settings):
        loaded = study(experiments={"later": {"init_from": "e"}}, **settings)
        return Keys(StudyState(loaded)).run(loaded.run(name))

    assert key() == key(workers=1, checkpoint_every=3) != key(seed=1)
    assert key("later") == key("later", workers=1) != key("later", seed=1)
    before = key()
    write_rows("a/north.csv", 41)
    assert key() != before


def test_a_raised_results_version_outdates_a_run_and_says_so(monkeypatch, capsys):
    train_here(mine := study())
    schema = type(mine.run("e").settings)
    monkeypatch.setattr(schema, "results_version", schema.results_version + 1)
    assert StudyState(mine).result(mine.run("e")) is None
    main(["keep", "study.yaml"])
    assert "what this release of everyrank computes for the task" in capsys.readouterr().out


def test_clean_lists_what_is_superseded_and_deletes_it_only_when_told(capsys):
    train_here(study(seed=1))
    old = [*Path("results/store").glob("runs/*/*/*"), *Path("results/store").glob("data/*/d")]
    write_rows("a/north.csv", 30)
    train_here(mine := study())
    capsys.readouterr()
    main(["clean"])
    listed = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[:-1]]
    assert sorted(listed) == sorted(map(str, old))
    assert len(stored_weights()) == 2
    main(["clean", "results", "--yes"])
    store.lock.cache_clear()
    assert not any(map(Path.exists, old))
    assert stored_weights() == {shown_weights()}
    assert StudyState(mine).result(mine.run("e"))


def test_clean_spares_the_run_that_a_shown_one_was_built_on(capsys):
    both = study(experiments={"later": {"init_from": "e"}})
    train_here(both)
    train_here(both, "later")
    train_here(study(seed=1))
    main(["clean"])
    assert "Nothing is superseded" in capsys.readouterr().out


@pytest.mark.parametrize("release", ["7ebf85f", "68737ac", "4554455"])
def test_training_over_an_earlier_release_keeps_its_weights_and_shards(release, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / release, "old"))
    weights = Path("results/runs/finished/default/model.safetensors").read_bytes()
    changes = {"datasets": {"rows": {"split": {"seed": 5}}}}
    jobs.shard_dataset(changed := load_study("study.yaml", overrides=changes), "rows")
    train_here(changed, "finished")
    old = next(
        path.parent
        for path in Path("results/store/runs").rglob("model.safetensors")
        if path.read_bytes() == weights
    )
    assert load_model(old).state_dict()
    assert len(list(Path("results/store/data").glob("*/rows/train"))) == 2
