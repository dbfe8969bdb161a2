"""An experiment's methods paragraph, made from the records of its finished runs."""

import shlex
from collections.abc import Iterable
from urllib.parse import urlsplit

from everyrank.report import metrics
from everyrank.report.comparison import Comparison
from everyrank.report.groups import as_written, settings_text
from everyrank.report.significance import FEWEST_SEEDS
from everyrank.report.study_results import StudyResults
from everyrank.study.schema import Run, Study
from everyrank.tasks.optimization import Optimizer
from everyrank.utils.marks import NotInKey, marked
from everyrank.utils.settings import flattened
from everyrank.utils.storage import Record

_SOFTWARE = ("everyrank", "python", "torch", "numpy")
_SHORT_HASH = 12
_MOST_LISTED = 8


def _listed(values: Iterable[object], last: str = "and") -> str:
    texts = list(dict.fromkeys(f"{v:,}" if type(v) is int else as_written(v) for v in values))
    if len(texts) > _MOST_LISTED:
        texts = [*texts[: _MOST_LISTED - 1], f"{len(texts) - _MOST_LISTED + 1} more"]
    return f" {last} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _either(records: Iterable[Record], key: str) -> str:
    return _listed((record[key] for record in records), "or")


def _split(split: Record) -> str:
    ways = {
        "folds": f"into {split.get('folds')} folds for cross-validation",
        "group_by": f"with each group by {split.get('group_by')} kept whole",
        "order_by": f"by {split.get('order_by')}, with the latest held out",
        "stratify": "stratified by class",
    }
    used = [text for key, text in ways.items() if split.get(key)]
    return f" It is split {', '.join(used)}." if used else ""


def _data(name: str, record: Record) -> str:
    settings = record["settings"]
    source, address = settings["source"], urlsplit(settings["source"])
    if address.hostname:  # Without a password or a token, as reports get passed on.
        source = f"{address.hostname}{address.path}"
    counts = _listed(f"{count:,} {split}" for split, count in record["splits"].items())
    left_out = f", and {len(record['rejected']):,} unreadable left out" * bool(record["rejected"])
    if "folds" in record:
        counts = f"{sum(record['splits'].values()):,}"
    return (
        f"The dataset {name} ({settings['kind']}, from {source}, fingerprint "
        f"{record['fingerprint'][:_SHORT_HASH]}) has {counts} samples{left_out}."
        f"{_split(settings['split'])}"
    )


def _shared(blocks: list[Record]) -> Record:
    """Return the values that all blocks agree on."""
    first, *others = map(flattened, blocks)
    agreed = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
    return {key: value for key, value in agreed.items() if value not in (None, "", [])}


def _optimizer(block: Record) -> Record:
    unused = Optimizer(name=block["name"]).unused_keys()
    return {key: value for key, value in block.items() if key not in unused}


def _training(results: list[Record], subject: str, idle: set[str]) -> str:
    settings, scores = [r["settings"] for r in results], [r["metrics"] for r in results]
    optimizers = [r.get("own_optimizer") or _optimizer(r["settings"]["optimizer"]) for r in results]
    own = {"name": "task-defined", "warmup_steps": 0}
    schedules = [own if r.get("own_schedule") else r["settings"]["schedule"] for r in results]
    used = _shared([s["model"] for s in settings])
    model = settings_text({key: value for key, value in used.items() if key not in idle})
    update = settings_text({k: v for k, v in _shared(optimizers).items() if k != "name"})
    optional: tuple[str, ...] = ("clip_norm", "max_samples", "max_test_samples", "init_from")
    optional += ("uses", "freeze", "ema", "best_by", "early_stopping")
    others = _shared([{key: s.get(key) for key in optional} for s in settings])
    others |= {"portable": True} if all(s.get("portable") for s in settings) else {}
    others |= {"balance": True} if all(s.get("balance") for s in settings) else {}
    shares = ("dataset", "shares_from_step")
    others |= _shared([{k: s[k] for k in shares if isinstance(s.get(k), dict)} for s in settings])
    warms_up = any(schedule["warmup_steps"] for schedule in schedules)
    warm_up = f" after {_either(schedules, 'warmup_steps')} steps of warm-up" if warms_up else ""
    stopped = any(score.get("stopped_early") for score in scores)
    cut_short = ", which early stopping cut short" if stopped else ""
    return (
        f"{subject} the task {_either(settings, 'task')} "
        f"({_either(scores, 'parameters')} parameters{f'; {model}' if model else ''}) "
        f"for {_either(scores, 'steps')} steps of {_either(settings, 'global_batch')} rows, "
        f"in micro-batches of {_either(settings, 'micro_batch')}, "
        f"with {_either(optimizers, 'name')}{f' ({update})' if update else ''} "
        f"and a {_either(schedules, 'name')} schedule{warm_up}{cut_short}."
        f"{f' Further settings are {settings_text(others)}.' if others else ''}"
    )


def _swept(runs: list[Run]) -> str:
    keys = dict.fromkeys(
        key for run in runs for key in run.swept if key not in ("seed", "fold", *run.searched)
    )
    return "; ".join(
        f"{key} over {_listed(run.swept[key] for run in runs if key in run.swept)}" for key in keys
    )


def _searched(results: StudyResults, run: Run) -> str:
    runs = results.study.runs_of(run.experiment)
    trials = {str([other.swept[key] for key in run.searched]) for other in runs}
    written = results.study.document["experiments"][run.experiment]["search"]
    lost = sum(other.label in results.diverged for other in runs)
    ranges = settings_text({key: written[key] for key in run.searched})
    diverged = f"; {lost} of the {len(runs)} runs diverged" if lost else ""
    return f"draw {len(trials)} trials from a scrambled Halton sequence ({ranges}{diverged})"


def _variants(study: Study, comparison: Comparison) -> list[str]:
    written = study.document["experiments"][comparison.experiment]["variants"]
    changes = {str(name): given or {} for name, given in written.items()}
    sweeps = [_swept([r for group in c.among for r in group.runs]) for c in comparison.choices]
    sentences = [f"Unless said otherwise, each variant sweeps {sweeps[0]}."] if sweeps[0] else []
    for choice, swept in zip(comparison.choices, sweeps, strict=True):
        own = flattened({k: v for k, v in changes[choice.name].items() if k != "sweep"})
        parts = ["is the baseline"] if choice is comparison.choices[0] else []
        if own:
            parts.append(f"sets {settings_text(own)}")
        if swept != sweeps[0]:
            parts.append(f"sweeps {swept or 'only the seed'}")
        chosen = ""
        if choice.by:
            by = metrics.in_words(choice.by)
            chosen = f"; {settings_text(choice.group.swept)} had the best mean {by}"
        does = _listed(parts) or "changes no setting"
        sentences.append(f"The variant {choice.name} {does}{chosen}.")
    if any("p_value" in row for row in comparison.rows):
        unit = next(row["paired_by"] for row in comparison.rows if "p_value" in row)
        corrected = ", with Nadeau and Bengio's correction of the variance" * (unit != "seed")
        sentences.append(
            f"Differences from the baseline were tested by two-sided t-tests paired by {unit}"
            f"{corrected}, where "
            f"there were {FEWEST_SEEDS} or more pairs, with Holm's correction over the variants "
            "for each metric."
        )
    return sentences


def _machine(results: list[Record]) -> str:
    machines = [result["environment"] for result in results]
    hardware = _listed((machine["gpu"] or machine["processor"] for machine in machines), "or")
    software = _listed(f"{n} {_either(machines, n)}" for n in _SOFTWARE if n in machines[0])
    sizes = _either(results, "world_size")
    commits = [machine["git_commit"] for machine in machines if machine["git_commit"]]
    hashes = _listed((result["source_digest"][:_SHORT_HASH] for result in results), "or")
    text = (
        f"Training ran on {sizes} rank{'s' * (sizes != '1')} of {hardware}, "
        f"in {_either(machines, 'precision')} under the strategy "
        f"{_either((result['settings'] for result in results), 'strategy')}, with {software}. "
        f"The code's digest is {hashes}"
    )
    text += f", at git commit {_listed(commits, 'or')}" if commits else ""
    weights = {result["weights_sha256"] for result in results}
    if len(weights) == 1:
        return f"{text}, and the weights' sha256 starts with {weights.pop()[:_SHORT_HASH]}."
    return f"{text}; runs.csv has the sha256 of each run's weights."


def methods(results: StudyResults, experiment: str, comparison: Comparison | None) -> str:
    """Return an empty text while no run has finished."""
    finished = [(run, r) for run, r in results.finished if run.experiment == experiment]
    if not finished:
        return ""
    runs, records = [run for run, _ in finished], [result for _, result in finished]
    datasets = dict.fromkeys(name for run in runs for name in run.settings.dataset_names)
    sentences = [_data(name, results.datasets[name]) for name in datasets]
    if cut := next((r for r in map(results.dataset_of, runs) if r.get("has_cut_validation")), None):
        count = cut["splits"]["validation"]
        sentences.append(f"For choosing, {count:,} of the training samples are a validation split.")
        if cut.get("tests_on_validation"):
            sentences.append("The source's validation part is the test split.")
    winner = comparison.choices[0] if comparison else None
    comparison = comparison if comparison and comparison.has_variants else None
    baseline = [result for _, result in comparison.choices[0].group.finished] if comparison else []
    described = [run for run, result in finished if result in (baseline or records)]
    idle = set.intersection(*(marked(run.settings, NotInKey) for run in described))
    idle = {key.removeprefix("model.") for key in idle if key.startswith("model.")}
    subject = "The baseline trains" if baseline else "We train"
    sentences.append(_training(baseline or records, subject, idle))
    ways = [_searched(results, runs[0])] if runs[0].searched else []
    best = ""
    if not comparison:
        ways += [f"sweep {swept}"] if (swept := _swept(runs)) else []
        by = winner and winner.by and metrics.in_words(winner.by)
        best = f"; {winner.group.label} had the best {by}" if winner and by else ""
    sentences += [f"We {' and '.join(ways)}{best}."] if ways else []
    sentences += _variants(results.study, comparison) if comparison else []
    seeds = sorted({run.settings.seed for run in runs})
    count = "The one finished run has" if len(runs) == 1 else f"The {len(runs)} finished runs have"
    sentences.append(f"{count} the seed{'s' * (len(seeds) > 1)} {_listed(map(str, seeds))}.")
    return " ".join([*sentences, _machine(records)])


def command_to_reproduce(study: Study, experiment: str) -> str:
    command = ["snakemake", "--cores", "all", experiment, "--forcerun", f"train_{experiment}"]
    if study.document.get("device") == "cuda":
        command[1:1] = ["--profile", "gpu"]
    return shlex.join([*command, "--configfile", *map(str, study.files)])
