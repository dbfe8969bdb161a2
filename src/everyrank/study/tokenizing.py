"""Which jobs tokenize a study's text, and whether what they have stored is current."""

from dataclasses import dataclass
from pathlib import Path

from everyrank.data.tokens.files import TOKENS, changed_files, is_complete, listed_parts
from everyrank.study import pins
from everyrank.study.provenance import starting_point
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.utils.storage import Record, digest_of, record_if_any


@dataclass(frozen=True)
class TokenJob:
    """Tokenizes one dataset for all the runs that name their tokenizer alike.

    Jobs that turn out to have the same tokenizer share its files.
    """

    dataset: str
    name: str
    runs: list[Run]

    def record(self, state: StudyState) -> Path:
        return state.data(self.dataset) / TOKENS / f"{self.name}.json"


def job_names(study: Study, run: Run) -> dict[str, str]:
    """Return, by dataset, the jobs whose tokens a run reads."""
    settings = run.settings
    if (keys := settings.tokenizer_keys()) is None:
        return {}
    name = digest_of([keys, settings.fold, run.chooses, str(settings.init_from)])[:8]
    return {d: name for d in settings.dataset_names if study.datasets[d].kind == "text"}


def token_jobs(study: Study) -> dict[tuple[str, str], TokenJob]:
    jobs: dict[tuple[str, str], TokenJob] = {}
    for run in study.runs:
        for key in job_names(study, run).items():
            jobs.setdefault(key, TokenJob(*key, [])).runs.append(run)
    return jobs


def digest(state: StudyState, job: TokenJob) -> str | None:
    """None while the shards have yet to be made."""
    if (dataset := state.dataset(job.dataset)) is None:
        return None
    study, run = state.study, job.runs[0]
    start = starting_point(run.settings, state.starting_weights(run), state.digests.checksum)
    revisions = pins.pinned(study.layout.pins, run.settings)
    code = state.digests.code(*run.settings.code())
    return digest_of([dataset["fingerprint"], start, revisions, code])


def current_record(state: StudyState, job: TokenJob) -> Record | None:
    """As for shards, only the files that were touched since their audit are read."""
    path = job.record(state)
    record = record_if_any(path, "tokens-audit")
    if record is None or record["digest"] != digest(state, job):
        return None
    audited_at = path.stat().st_mtime
    for split in record["splits"].values():
        if not is_complete(folder := path.parent / split["folder"]):
            return None
        for part in listed_parts(folder):
            if changed_files(folder, part, state.digests.checksum, audited_at):
                return None
    return record
