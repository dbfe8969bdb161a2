"""Says before training how many epochs of each dataset or class a mixture will see."""

from everyrank.data.shards.manifest import DATASET
from everyrank.study.schema import Run
from everyrank.study.state import StudyState
from everyrank.study.tokenizing import TokenJob, current_record, job_names
from everyrank.tasks.mixture import MixturePlan, Pool
from everyrank.utils.storage import read_record

_MOST_PLANS = 8


def _pools(state: StudyState, run: Run, name: str) -> list[Pool] | None:
    """None if the records do not tell."""
    settings, study = run.settings, state.study
    if state.dataset(name) is None:
        return None
    record = read_record(state.folder_of(run, name) / DATASET, "dataset")
    samples = record["splits"]["train"]
    is_cut = (settings.max_samples or samples) < samples
    if settings.balance:
        counts = {} if is_cut else record.get("class_counts", {}).get("train", {})
        return [Pool(name, str(label), count) for label, count in counts.items() if count] or None
    job = job_names(study, run).get(name)
    tokenized = job and not is_cut and current_record(state, TokenJob(name, job, [run]))
    tokens = tokenized["splits"].get("train", {}).get("tokens") if tokenized else None
    rows = settings.rows_of(min(samples, settings.max_samples or samples), tokens, record["info"])
    return [Pool(name, None, rows)] if rows else None


def _plan(state: StudyState, run: Run) -> str:
    settings = run.settings
    each = [_pools(state, run, name) for name in settings.dataset_names]
    if not all(each):
        return "the epochs of each dataset depend on its rows; everyrank preview counts them"
    plan = MixturePlan(settings, [pool for pools in each for pool in pools or ()])
    return plan.describe(settings.steps or (settings.epochs or 0) * plan.steps_per_epoch)


def mixture_plans(state: StudyState, runs: list[Run]) -> list[str]:
    """Runs with the same plan share a paragraph."""
    labels: dict[str, list[str]] = {}
    for run in runs:
        if (run.settings.is_mixture or run.settings.balance) and len(labels) < _MOST_PLANS:
            labels.setdefault(_plan(state, run), []).append(run.label)
    return [
        f"{first}{f' and {len(others)} more' if others else ''}: {plan}"
        for plan, (first, *others) in labels.items()
    ]
