"""The manual's commands work as written."""

import re
import sys
from pathlib import Path

import pytest
from environments import environment_with
from helpers import ROOT, run

import everyrank
from everyrank import load_tables

OWN_LOOP = """
import torch
from everyrank import Steps, weights_hash

torch.manual_seed(0)
model, rows = torch.nn.Linear(4, 1), torch.randn(16, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in Steps(model, rows, global_batch=8, micro_batch=4, epochs=2, seed=1):
    for batch in step:
        (model(batch).square().sum() / step.rows).backward()
    optimizer.step()
    optimizer.zero_grad()
print(weights_hash(model))
"""


def test_every_public_name_is_in_the_api_reference():
    page = (ROOT / "docs/reference/api.md").read_text()
    documented = {line.rpartition(".")[2] for line in re.findall(r"^::: (.*)", page, re.MULTILINE)}
    assert documented == set(everyrank.__all__)
    assert [name for name in documented if not getattr(everyrank, name).__doc__] == []


@pytest.mark.slow
def test_the_tutorial_runs_from_a_new_folder(tmp_path):
    """Each block is a file that names itself on its first line, or commands."""
    page = (ROOT / "docs/tutorial/index.md").read_text().partition("## 2.")[2]
    on_path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    folder, output = tmp_path, ""
    for language, text in re.findall(r"```(sh|python|yaml)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            output += run("bash", "-ec", text, cwd=folder, env=on_path).stdout
            folder = tmp_path / "wine"
        else:
            (folder / text.split()[1]).write_text(text)
    runs = load_tables(folder / "results")["runs"]
    assert (len(runs), set(runs["status"])) == (5, {"finished"})
    assert runs["test_accuracy"].min() > 0.8
    assert "The weights are the same, bit for bit." in output
    assert "The runs part at step 1" in output


@pytest.mark.slow
def test_steps_works_where_only_torch_and_numpy_are_installed(tmp_path):
    environment_with(tmp_path / "env", "torch", "numpy")
    python, alone = tmp_path / "env/bin/python", {"PYTHONPATH": ""}
    run(python, "-m", "pip", "install", "--no-deps", ROOT, env=alone)
    assert run(python, "-c", "import pydantic", check=False, env=alone).returncode
    light, full = run(python, "-c", OWN_LOOP, env=alone), run(sys.executable, "-c", OWN_LOOP)
    assert re.fullmatch(r"[0-9a-f]{64}", light.stdout.split()[-1])
    assert light.stdout.split()[-1] == full.stdout.split()[-1]
