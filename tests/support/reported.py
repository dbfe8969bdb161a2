"""One trained study that the tests of the tables, the page and `status` share."""

import json
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
from helpers import on_ranks, write_idx

from everyrank import load_study
from everyrank.report.page import write_report
from everyrank.report.study_results import StudyResults
from everyrank.study.jobs import shard_dataset

HOSTILE = "<b>50%_of $x$ & λ"
MLP = {"task": "mlp", "dataset": "rows", "steps": 6, "global_batch": 16, "micro_batch": 8}
MLP |= {"checkpoint_every": 2, "parity_steps": 1, "allow": ["below_baseline"]}
STUDY = {
    "datasets": {
        "rows": {"kind": "table", "source": "rows.csv", "split": {"validation": 0.2}},
        "images": {"kind": "images", "source": "images"},
    },
    "experiments": {
        "ranks": MLP | {"sweep": {"seed": [1, 2], "world_size": [1, 2]}},
        "wide": MLP
        | {"variants": {"base": {}, HOSTILE: {"model.hidden": 64}}}
        | {"sweep": {"seed": [1, 2, 3], "optimizer.lr": [1e-5, 1e-2]}},
        "cnn": {"task": "cnn", "dataset": "images", "steps": 1, "keep_best": True}
        | {"allow": ["below_baseline"]},
    },
}


def trained(tmp_path_factory):
    """Return the study's folder, laid out as the pipeline leaves it. Its paths are relative."""
    return _train_in(tmp_path_factory.getbasetemp() / "reported")


@cache
def _train_in(folder):
    write_idx(folder / "images")
    features = np.random.RandomState(0).randn(100, 2)
    rows = "".join(f"{a:.3f},{b:.3f},{int(a > b)}\n" for a, b in features)
    (folder / "rows.csv").write_text("a,b,label\n" + rows)
    with chdir(folder):
        for path in map(Path, ("study.yaml", "results/study.json", "results/studies/s/study.json")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(STUDY))
        study = load_study("study.yaml")
        for name in study.datasets:
            shard_dataset(study, name)
        for size, audits in ((1, []), (2, study.datasets)):
            runs = [run.label for run in study.runs if run.settings.world_size == size]
            on_ranks(size, study, *runs, *audits)
        write_report(StudyResults.gather(study))
    return folder


def copy_of_trained(tmp_path_factory, tmp_path):
    return shutil.copytree(trained(tmp_path_factory), tmp_path / "my study", symlinks=True)


def change_record(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
