"""`everyrank bundle`, and `reproduce` from that file alone."""

import shutil
import sys
import zipfile

import pytest
from helpers import flip_byte, replay_here, run, sharded_study, train_here

from everyrank.cli import main

TASK = """
import pathlib, torch
from everyrank import Task
import bundled_net

class Mine(Task):
    def build_model(self):
        return bundled_net.build()

    def loss(self, model, batch):
        scale = float(pathlib.Path("scale.txt").read_text())
        return model(batch["features"]).square().sum() * scale
"""
ROWS = "a,b,label\n" + "".join(f"{n},{n % 7},{n % 2}\n" for n in range(20))


@pytest.fixture
def bundles(tmp_path, monkeypatch):
    """Bundles of a study that is then deleted, in an empty working directory."""
    lab = tmp_path / "lab"
    lab.mkdir()
    monkeypatch.chdir(lab)
    monkeypatch.setattr(sys, "path", list(sys.path))
    net = "import torch\ndef build():\n    return torch.nn.Linear(2, 1)\n"
    for name, text in {
        "task.py": TASK,
        "bundled_net.py": net,
        "scale.txt": "2",
        "t.csv": ROWS,
    }.items():
        (lab / name).write_text(text)
    first = {"task": f"{lab}/task.py:Mine", "dataset": "rows", "steps": 4, "inputs": ["scale.txt"]}
    experiments = {"first": first, "e": first | {"init_from": "first", "checkpoint_every": 2}}
    experiments["plain"] = {"task": "mlp", "dataset": "rows", "steps": 2}
    study = sharded_study(
        lab, {"rows": {"kind": "table", "source": "t.csv", "allow": ["id_column"]}}, experiments
    )
    for name in experiments:
        train_here(study, name)
    main(["bundle", "results/runs/e/default", "--out", "../own.zip", "--with-data"])
    main(["bundle", "results/runs/plain/default", "--out", "../plain.zip"])
    (lab / "scale.txt").write_text("3")
    with pytest.raises(SystemExit):
        main(["bundle", "results/runs/e/default", "--out", "../stale.zip"])
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(lab)
    return tmp_path


def refusal(capfd, *arguments):
    capfd.readouterr()
    with pytest.raises(SystemExit):
        main(["reproduce", *arguments])
    output = "".join(capfd.readouterr())
    assert "starting at step" not in output
    return output


def test_a_bundle_reproduces_alone_once_its_code_is_trusted(bundles, monkeypatch, capfd):
    replay_here(monkeypatch)
    said = refusal(capfd, "own.zip")
    assert "bundled_net.py" in said
    assert "add --trust" in said
    assert main(["reproduce", "own.zip", "--trust"]) == 0
    assert main(["reproduce", "own.zip", "--trust", "--from-step", "2"]) == 0
    assert "torch==" in zipfile.ZipFile("own.zip").read("requirements.txt").decode()


def test_without_data_it_needs_the_same_data(bundles, monkeypatch, capfd):
    replay_here(monkeypatch)
    assert "name it with --data" in refusal(capfd, "plain.zip")
    (bundles / "mine.csv").write_text(ROWS.replace("19,5", "19,6").replace("\n1,1", "\n1,2"))
    assert "is other data" in refusal(capfd, "plain.zip", "--data", "mine.csv")
    (bundles / "mine.csv").write_text(ROWS)
    assert main(["reproduce", "plain.zip", "--data", "mine.csv"]) == 0


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path.with_name("changed.zip"), "w") as new:
        for name, content in members.items():
            new.writestr(name, content)
    return "changed.zip"


def test_a_damaged_or_altered_bundle_is_refused(bundles, capfd):
    path = bundles / "own.zip"
    edited = rewritten(path, lambda name, data: b"3" if name.endswith("scale.txt") else data)
    assert "scale.txt has changed" in refusal(capfd, edited, "--trust")
    escaping = rewritten(path, lambda _, data: data.replace(b'"home": "files', b'"home": "..'))
    assert "points outside it" in refusal(capfd, escaping, "--trust")
    flip_byte(path, 200)
    assert "is damaged" in refusal(capfd, "own.zip", "--trust")


@pytest.mark.slow
def test_it_works_in_a_new_process_on_other_ranks(bundles):
    run(sys.executable, "-m", "everyrank", "reproduce", "own.zip", "--trust", "--world-size", 2)
