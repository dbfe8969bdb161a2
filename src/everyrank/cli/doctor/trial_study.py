"""A study of every built-in task, on data that the tasks generate."""

import json
from dataclasses import replace
from pathlib import Path

from everyrank.cli.doctor.findings import Finding
from everyrank.study.jobs import shard_dataset
from everyrank.study.loading import load_study
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run, Study
from everyrank.tasks.registry import TASKS, task_named
from everyrank.utils.errors import StudyError
from everyrank.utils.user_code import load_reference

HALFWAY = 2
_COMMON = {"steps": 2 * HALFWAY, "checkpoint_every": HALFWAY, "evaluate_every": 0}
_COMMON |= {"parity_steps": 1, "stall_timeout": 120}


def make_study(folder: Path, device: str) -> tuple[Study, list[Finding]]:
    """Write and shard the study. Also return the trials that lack a package."""
    datasets, experiments, left_out = {}, {}, []
    for name in TASKS:
        schema = task_named(name)
        (folder / name).mkdir()
        datasets[name], trials = load_reference(str(schema.trials))(folder / name, device)
        for trial, given in trials.items():
            settings = _COMMON | {"dataset": name, "device": device} | given
            try:
                schema.model_validate(settings).check()
                experiments[trial] = settings
            except StudyError as error:
                left_out.append(Finding(trial, "not tried", str(error).partition(". ")[0]))
    document = {
        "results": str(folder / "results"),
        "datasets": datasets,
        "experiments": experiments,
    }
    (folder / "study.json").write_text(json.dumps(document))
    study = load_study(folder / "study.json")
    for name in datasets:
        shard_dataset(study, name)
    return study, left_out


def variation(run: Run, name: str) -> Run:
    """Return the run in a folder of its own. `resumed` starts halfway through the run `one`."""
    settings = run.settings
    if name == "resumed":
        halfway, _ = RunFolder(run.folder.with_name("one")).checkpoints_tagged()
        settings = settings.model_copy(update={"resume_from": halfway})
    return replace(run, name=name, settings=settings, folder=run.folder.with_name(name))
