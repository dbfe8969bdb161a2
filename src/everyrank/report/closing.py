"""What the pipeline prints when it ends."""

from everyrank.report import metrics as names
from everyrank.report.comparison import comparisons_of
from everyrank.report.conclusions import answer
from everyrank.report.findings import all_findings, joined
from everyrank.report.study_results import StudyResults
from everyrank.study.schema import Run
from everyrank.utils.findings import as_line, needs_attention
from everyrank.utils.storage import Record

_MOST_LINES = 20


def closing_lines(results: StudyResults) -> str:
    study, finished = results.study, results.finished
    lines = [_scores(run, result) for run, result in finished[:_MOST_LINES]]
    lines += [
        f"{run.label}: {status}"
        for run in study.runs
        if (status := results.status(run)) in ("failed", "diverged")
    ]
    lines += results.kept()[:_MOST_LINES]
    for group in results.same_bits_groups()[:3]:
        lines += [
            f"{result['weights_sha256']}  {run.label}, world size {result['world_size']}"
            for run, result in group
        ]
    comparisons = comparisons_of(results)
    sweeps = {name: answer(found) for name, found in comparisons.items() if not found.has_variants}
    lines += [f"{name}: {winner}" for name, winner in sweeps.items() if winner]
    if len(sweeps) < len(comparisons):
        lines.append(f"Comparison: {(study.layout.tables / 'summary.md').absolute()}")
    found = [pair for pair in all_findings(results, comparisons) if pair[1]["level"] != "note"]
    shown = sorted(joined(found), key=lambda pair: pair[1]["allowed"])
    lines += [as_line(finding, subject) for subject, finding in shown[:_MOST_LINES]]
    if shown[_MOST_LINES:]:
        lines.append(f"The report has {len(shown) - _MOST_LINES} more findings")
    report = f"Report: {study.layout.report.absolute()}"
    if jobs := results.failed_jobs:
        undone = ", ".join(jobs[:6]) + (", ..." if jobs[6:] else "")
        return "\n".join([*lines, report, f"The pipeline FAILED. Not done: {undone}"])
    warnings = sum(needs_attention(finding) for _, finding in shown)
    return "\n".join([*lines, _tally(results, warnings), report])


def _tally(results: StudyResults, warnings: int) -> str:
    checks, runs = results.checks(), len(results.study.runs)
    made = [check for check in checks if check["applies"]]
    line = f"{sum(check['passed'] for check in made)} of {len(made)} checks passed"
    if idle := len(checks) - len(made):
        line += f"; {idle} more had nothing to compare"
    if waiting := runs - len(results.runs) - len(results.diverged):
        line += f"; {waiting} of the study's {runs} runs have no result yet"
    return line + f"; {warnings} warning{'s' * (warnings > 1)} to read" * bool(warnings)


def _scores(run: Run, result: Record) -> str:
    metrics = result["metrics"]

    def first_of(prefix: str) -> list[str]:
        wanted = (f"{prefix}_{kind}" for kind in ("accuracy", "reward", "perplexity", "loss"))
        return [name for name in wanted if name in metrics][:1]

    def with_baseline(name: str) -> str:
        baseline = metrics.get(names.baseline_of(name))
        beside = "" if baseline is None else f" (baseline {baseline:.4f})"
        return f"{name} {metrics[name]:.4f}{beside}"

    kinds = ["loss", "accuracy", "rmse", "perplexity", "reward", *run.settings.metrics]
    split = "test" if names.of_split(metrics, "test") else "validation"
    shown = ["train_loss", *(f"{split}_{kind}" for kind in dict.fromkeys(kinds))]
    for prefix in ("best_test", "ema_test", *(f"test_{n}" for n in run.settings.scored_by_name)):
        shown += first_of(prefix)
    numbers = [with_baseline(name) for name in shown if name in metrics]
    if positive := result.get("positive_class") if run.settings.metrics else None:
        numbers.append(f"positive class {positive}")
    if metrics.get("stopped_early"):
        numbers.append(f"stopped early at step {metrics['steps']:,}")
    return f"{run.label}: {', '.join(numbers)}"
