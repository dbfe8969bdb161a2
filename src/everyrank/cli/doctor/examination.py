"""Runs the trials on one rank and on two, and says what held."""

import contextlib
import io
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from everyrank.cli.doctor import findings
from everyrank.cli.doctor.findings import Finding, judged
from everyrank.cli.doctor.trial_study import make_study
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run, Study
from everyrank.utils.installation import SCRIPTS
from everyrank.utils.progress import echo
from everyrank.workflow.launch import cuda_check
from everyrank.workflow.launch.gpus import most_for_one_job, visible_gpus
from everyrank.workflow.launch.launcher import launch

_LINES_OF_AN_ERROR = 12
_VARIATIONS = {"one": "1 rank", "two": "2 ranks", "resumed": "a resume on 2 ranks"}


def _devices(device: str) -> Iterator[Finding]:
    if device == "cpu":
        why = "--device cpu was given" if visible_gpus() else "nvidia-smi shows no GPU"
        yield Finding("CUDA, its driver and NCCL", "not tried", why)
        return
    problem = cuda_check.problem_in_own_process() if visible_gpus() else "nvidia-smi shows no GPU"
    usable = f"torch {version('torch')} can use all {len(visible_gpus())} visible"
    yield judged("GPUs and driver", not problem, problem or usable)
    if most_for_one_job() == 1:
        yield Finding("NCCL between GPUs", "not tried", "a job can have only one GPU here")


def _variations_of(run: Run) -> list[str]:
    """Only `exact` without tensor parallelism promises one hash on one rank and on two."""
    promises = run.settings.strategy_spec.is_exact and run.settings.tensor_parallel == 1
    return list(_VARIATIONS) if promises else ["two"]


def _run_jobs(folder: Path, jobs: list[str], ranks: int, device: str) -> dict[str, str]:
    """Return the error of each job that failed. Those after it get a new launch."""
    errors: dict[str, str] = {}
    log, started = folder / "ranks.log", folder / "started"
    while jobs:
        started.unlink(missing_ok=True)
        command = [str(SCRIPTS / "doctor_rank.py"), str(folder), *jobs]
        if launch(command, ranks, device, log=log, quiet=True) == 0:
            break
        lines = log.read_text(errors="replace").splitlines()[-_LINES_OF_AN_ERROR:]
        error = "".join(f"\n    {line}" for line in lines)
        if not started.exists():
            return errors | dict.fromkeys(jobs, error)
        errors[started.read_text()] = error
        jobs = jobs[jobs.index(started.read_text()) + 1 :]
    return errors


def judge(run: Run, errors: dict[str, str]) -> Finding:
    hashes, wanted = {}, _variations_of(run)
    for name in wanted:
        result = RunFolder(run.folder.with_name(name)).result()
        if result is None:
            error = errors.get(f"{run.experiment}/{name}", "it left no result")
            return judged(run.experiment, False, f"on {_VARIATIONS[name]}: {error}")
        for check in result["checks"]:
            if not check["passed"]:
                detail = f"on {_VARIATIONS[name]}, {check['check']} failed: {check['detail']}"
                return judged(run.experiment, False, detail)
        hashes[_VARIATIONS[name]] = result["weights_sha256"][:12]
    if len(set(hashes.values())) > 1:
        listed = ", ".join(f"{found} on {where}" for where, found in hashes.items())
        return judged(run.experiment, False, f"the hashes differ: {listed}")
    same = "one hash on 1 and 2 ranks and across a resume" if len(wanted) > 1 else "on 2 ranks"
    return judged(run.experiment, True, f"all checks passed, {same}")


def _trials(study: Study, folder: Path, device: str) -> Iterator[Finding]:
    jobs = [f"{run.experiment}/{name}" for run in study.runs for name in _variations_of(run)]
    alone = [job for job in jobs if job.endswith("/one")]
    echo(f"Training {len(study.runs)} small models on 1 rank and on 2, on the {device.upper()} ...")
    errors = _run_jobs(folder, ["attention", *alone], 1, device)
    # What has failed on one rank is not tried on two.
    shared = [job for job in jobs if job not in alone and f"{job.split('/')[0]}/one" not in errors]
    errors |= _run_jobs(folder, ["collectives", *shared], 2, device)
    yield from findings.read(folder / "findings.jsonl")
    yield from (judged(job, False, error) for job, error in errors.items() if "/" not in job)
    yield from (judge(run, errors) for run in study.runs)


def examine(device: str | None) -> bool:
    """Print the findings, and return whether all that could be tried has held."""
    device = device or ("cuda" if visible_gpus() else "cpu")
    found = list(_devices(device))
    if all(finding.outcome != "FAILED" for finding in found):
        with tempfile.TemporaryDirectory(prefix="everyrank-doctor-") as temporary:
            with contextlib.redirect_stdout(io.StringIO()):  # Sharding's progress.
                study, left_out = make_study(Path(temporary), device)
            found += [*_trials(study, Path(temporary), device), *left_out]
    for subject, outcome, detail in found:
        echo(f"{outcome:<10} {subject}: {detail}")
    tally = Counter(finding.outcome for finding in found)
    echo(f"{tally['held']} held, {tally['FAILED']} failed, {tally['not tried']} not tried")
    return not tally["FAILED"]
