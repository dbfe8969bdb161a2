"""`everyrank join`: adds this machine's ranks to a running job."""

import json
import socket
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from everyrank.study.loading import load_started
from everyrank.study.run_folder import RunFolder
from everyrank.study.schema import Run
from everyrank.study.state import StudyState
from everyrank.utils.errors import StudyError, TrainingError
from everyrank.utils.installation import SCRIPTS
from everyrank.utils.progress import echo
from everyrank.utils.storage import Record, record_if_any
from everyrank.workflow.launch import gpus
from everyrank.workflow.launch.launcher import launch


def _refuse_ranks(run: Run, ranks: int) -> None:
    settings = run.settings
    if not settings.elastic:
        raise StudyError(f"{run.label} takes no other ranks. Start it with  elastic: true")
    if ranks < 1 or ranks % settings.tensor_parallel:
        raise StudyError(f"make --ranks a multiple of tensor_parallel ({settings.tensor_parallel})")
    if settings.device == "cuda" and ranks > (most := gpus.most_for_one_job()):
        raise StudyError(f"each rank needs a GPU of its own, and {most} are here. Lower --ranks")


def _running_job(run: Run) -> Record:
    if (job := record_if_any(RunFolder(run.folder).rendezvous, "rendezvous")) is None:
        raise TrainingError(
            f"{run.folder}: no elastic job is training here. Start the study first; this machine "
            "has to see the same results folder."
        )
    try:
        socket.create_connection((job["address"], job["port"]), timeout=10).close()
    except OSError as error:
        raise TrainingError(
            f"{run.label}: nothing answers at {job['address']}:{job['port']} ({error}). If the job "
            "still runs, start it with MASTER_ADDR set to an address that this machine reaches."
        ) from error
    return job


def _join(given: Namespace) -> int:
    study = load_started(given.study)
    run = study.run(given.experiment, given.run)
    _refuse_ranks(run, given.ranks)
    job, device = _running_job(run), run.settings.device
    with tempfile.TemporaryDirectory() as folder:
        # Ranks read the study at each restart, and an edit must not reach them.
        (copy := Path(folder, "study.json")).write_text(json.dumps(study.document, default=str))
        names = [str(copy), run.experiment, run.name]
        status = launch([str(SCRIPTS / "admit.py"), *names], 1, device)
        status = status or launch(
            [str(SCRIPTS / "train.py"), *names], given.ranks, device, joins=job
        )
    if not status and StudyState(study).result(run) is None:
        raise TrainingError(f"{run.label}: the job has ended without a result. See its log.")
    if not status:
        echo(f"{run.label}: has finished")
    return status


def add_command(commands: Any) -> None:
    parser = commands.add_parser("join", help="add this machine's ranks to a running elastic job")
    parser.add_argument("study", type=Path, metavar="STUDY")
    parser.add_argument("experiment", metavar="EXPERIMENT")
    parser.add_argument("run", nargs="?", metavar="RUN", help="which run of a sweep")
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="default: 1")
    parser.set_defaults(action=_join)
