"""What one start of Snakemake has settled: the study, its keys, and where its jobs run.

It is stored beside the study's copy, because each job on a cluster reads the rules again, and has
to come to the same paths whatever has been edited since.
"""

import itertools
import json
import os
import re
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from everyrank.data.sources.listing import source_files
from everyrank.data.sources.settings import Store
from everyrank.data.sources.stores import pin_listings
from everyrank.study.document import read_document
from everyrank.study.keys import Keys
from everyrank.study.layout import STARTED_IN, Layout
from everyrank.study.loading import load_started, load_study
from everyrank.study.schema import Study
from everyrank.study.state import StudyState
from everyrank.utils.errors import StudyError
from everyrank.utils.storage import digest_of, read_record, write_record, write_text
from everyrank.workflow.command_line import CommandLine

_PLAN = "plan.json"
_BYTES_OF_A_DATA_JOB = 2**30
_MOST_DATA_JOBS = 64
# A workflow may have several studies as modules, which its jobs meet in the same order.
_VARIABLES = (f"EVERYRANK_PLAN_{number}" for number in itertools.count(1))


@dataclass(frozen=True)
class Plan:
    name: str
    files: list[str]
    overrides: dict[str, Any]
    on_cluster: bool
    default_resources: dict[str, Any]
    sources_are_final: bool
    forced: list[str]
    data_keys: dict[str, str]
    audit_keys: dict[str, str]
    run_keys: dict[str, str]
    data_jobs: dict[str, int]
    """How many jobs share the work on each dataset."""
    request: str = field(default_factory=lambda: uuid4().hex[:8])
    """Tells a forced job from its retry."""


def study_of(command: CommandLine, config: dict[str, Any], default: Path) -> tuple[Study, dict]:
    """Return the study and its overrides. Snakemake's reading of a file allows repeated keys."""
    paths, overrides = command.config_files, command.overrides
    written = {key for path in paths if path.exists() for key in read_document(path)[0]}
    is_in_the_files = "datasets" in written and written <= config.keys()
    if "datasets" in config and command.passes_a_config and not is_in_the_files:
        paths, overrides = [], dict(config)
    elif not paths:
        paths = [default]
    overrides = overrides | ({"device": "cuda"} if command.on_gpu else {})
    files, may_be_made = map(os.path.relpath, paths), command.may_make_sources
    study = load_study(*files, overrides=overrides, will_be_made=lambda _: may_be_made)
    if re.search("[{}]", str(study.layout.root)):
        raise StudyError(f"results: {study.layout.root}: Snakemake needs a path without braces")
    return study, json.loads(json.dumps(overrides, default=str))


def make_plan(command: CommandLine, state: StudyState, overrides: dict[str, Any]) -> Plan:
    study, files = state.study, list(map(str, state.study.files))
    keys = Keys(state, sources_are_final=not command.may_make_sources)
    stem = re.sub(r"\W+", "_", Path(files[0]).stem) if files else "module"
    return Plan(
        name=f"{stem}-{digest_of([files, overrides])[:8]}",
        files=files,
        overrides=overrides,
        on_cluster=command.on_cluster,
        default_resources=command.default_resources,
        sources_are_final=not command.may_make_sources,
        forced=command.forced,
        data_keys={name: keys.dataset(name) for name in study.datasets},
        audit_keys={name: keys.audit(name) for name in study.datasets},
        run_keys={run.label: keys.run(run) for run in study.runs},
        data_jobs={name: data_jobs(state, name, command.on_cluster) for name in study.datasets},
    )


def data_jobs(state: StudyState, dataset: str, on_cluster: bool) -> int:
    settings = state.study.datasets[dataset]
    if isinstance(settings.jobs, int):
        return settings.jobs
    origin, size = settings.origin, 0
    if on_cluster and isinstance(origin, Store):
        size = state.digests.listings()[origin.address].size
    elif on_cluster and isinstance(origin, Path):
        size = sum(path.stat().st_size for path in source_files(origin).values() if path.exists())
    return min(_MOST_DATA_JOBS, max(1, round(size / _BYTES_OF_A_DATA_JOB)))


def layout_of(study: Study, plan: Plan) -> Layout:
    return replace(study.layout, study_name=plan.name)


def store_study(study: Study, path: Path) -> None:
    write_text(path, json.dumps(study.document, indent=1, ensure_ascii=False, default=str) + "\n")
    write_text(path.with_name(STARTED_IN), str(Path.cwd()))


def store_plan(state: StudyState, plan: Plan) -> None:
    """Jobs read their study's own copy, so neither an edit nor another study can reach them."""
    study, layout = state.study, layout_of(state.study, plan)
    for path in (layout.snapshot, study.layout.snapshot):
        store_study(study, path)
    pin_listings(state.digests.listings(), layout.snapshot.with_name("listings"))
    stored = [layout.stored_data(*names) for names in plan.data_keys.items()]
    stored += [layout.stored_run(r.experiment, r.name, plan.run_keys[r.label]) for r in study.runs]
    record = {
        "files": plan.files or sorted(study.datasets),
        "time": time.time(),
        "stored": [str(path.relative_to(layout.root)) for path in stored],  # For `clean` to spare.
        "plan": asdict(replace(plan, overrides={})),  # An override may hold a URL's password.
    }
    write_record(path := layout.snapshot.with_name(_PLAN), "plan", record)
    os.environ[next(_VARIABLES)] = str(path.absolute())


def stored_plan() -> tuple[Study, Plan]:
    """Return those of the Snakemake that has started this one."""
    if (variable := next(_VARIABLES)) not in os.environ:
        raise StudyError(f"{variable} is not set. Have the cluster pass the environment to jobs.")
    path = Path(os.environ[variable])
    return load_started(path.with_name("study.json")), Plan(**read_record(path, "plan")["plan"])
