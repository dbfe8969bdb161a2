"""Counts the weights of a model that only its code describes, for a cluster job's memory.

Planning imports no torch, so a process of its own builds the model, on the meta device.
"""

import json
import subprocess
import sys
from pathlib import Path

from everyrank.data.mixtures import read_dataset, stored_fingerprint
from everyrank.study.loading import load_started
from everyrank.study.schema import Run
from everyrank.study.state import StudyState
from everyrank.tasks.settings import Footprint
from everyrank.utils.import_graph import code_digests
from everyrank.utils.progress import echo
from everyrank.utils.storage import digest_of, write_text


def footprint_of(state: StudyState, run: Run, snapshot: Path) -> Footprint:
    """Until the data is sharded, this is the task's own estimate. Snakemake then asks again."""
    study, settings = state.study, run.settings
    is_estimated = settings.footprint() != Footprint() or not snapshot.exists()
    if is_estimated or not (data := stored_fingerprint(study.data_of(run), settings.dataset)):
        return settings.footprint()
    made_from = [settings.model_dump(mode="json")["model"], code_digests(*settings.code())]
    key = digest_of([settings.task, made_from, data])
    known = study.layout.root / "stamps" / "sizes" / f"{key[:16]}.json"
    if not known.exists():
        command = [sys.executable, "-P", "-m", __name__, str(snapshot), run.experiment, run.name]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            echo(
                f"{run.label}: its model cannot be built without memory, so its job asks for that "
                f"of 50M weights. Set resources.memory_mb. {done.stderr.strip()[-200:]}"
            )
        write_text(known, "[]" if done.returncode else done.stdout.splitlines()[-1])
    return Footprint(*json.loads(known.read_bytes()))


def _count(snapshot: str, experiment: str, name: str) -> list[float]:
    import torch

    from everyrank.study.pins import pinned
    from everyrank.tasks.loading import load_task

    study = load_started(snapshot)
    run = study.run(experiment, name)
    task = load_task(run.settings, read_dataset(study.data_of(run), run.settings.dataset)["info"])
    task.revisions, task.is_restoring = pinned(study.layout.pins, run.settings), True
    with torch.device("meta"):
        weights = list(task.build_model().parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    return [sum(weight.numel() for weight in chosen) / 1e6 for chosen in (weights, trained)]


if __name__ == "__main__":
    print(json.dumps(_count(*sys.argv[1:])))
