"""Gathers the records that are current for a study, and the verdicts of all their checks."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from everyrank.checks.verdict import verdict
from everyrank.errors import EveryrankError, bullets
from everyrank.shards.manifest import DATASET
from everyrank.storage import Record, read_record
from everyrank.study.digests import Digests
from everyrank.study.schema import Run, Study

_NOT_ARITHMETIC = ("git_commit", "everyrank")
_MOST_LINES = 20


def _current(path: Path, kind: str, digest: str) -> Record | None:
    record = read_record(path, kind) if path.exists() else None
    return record if record and record["digest"] == digest else None


@dataclass
class Evidence:
    """Records made with other settings, data or code than the study's are left out."""

    study: Study
    datasets: dict[str, Record]
    audits: dict[str, Record]
    results: dict[str, Record]
    """By run label."""

    @classmethod
    def gather(cls, study: Study) -> "Evidence":
        digests, layout = Digests(study), study.layout
        evidence = cls(study, {}, {}, {})
        for name in study.datasets:
            if found := _current(layout.data(name) / DATASET, "dataset", digests.dataset(name)):
                evidence.datasets[name] = found
            if found := _current(layout.audit(name), "audit", digests.audit(name)):
                evidence.audits[name] = found
        for run in study.runs:
            if found := _current(run.folder / "result.json", "result", digests.run(run)):
                evidence.results[run.label] = found
        return evidence

    @property
    def finished(self) -> list[tuple[Run, Record]]:
        return [
            (run, self.results[run.label]) for run in self.study.runs if run.label in self.results
        ]

    def status(self, run: Run) -> str:
        if run.label in self.results:
            return "finished"
        # A job that succeeded has left a stamp, even if its settings have changed since.
        job, layout = ("train", run.experiment, run.name), self.study.layout
        return (
            "failed" if layout.log(*job).exists() and not layout.stamp(*job).exists() else "not run"
        )

    def same_bits_groups(self) -> list[list[tuple[Run, Record]]]:
        """Return the sets of `exact` runs that differ in nothing that may change their weights."""
        groups = defaultdict(list)
        for run, result in self.finished:
            if run.settings.strategy == "exact":
                machine = {
                    k: v for k, v in result["environment"].items() if k not in _NOT_ARITHMETIC
                }
                groups[result["resume_digest"], str(machine)].append((run, result))
        return [group for group in groups.values() if len(group) > 1]

    def checks(self) -> list[Record]:
        rows = [
            {"subject": subject} | check
            for subject, record in (*self.audits.items(), *self.results.items())
            for check in record["checks"]
        ]
        for group in self.same_bits_groups():
            hashes = {result["weights_sha256"] for _, result in group}
            sizes = ", ".join(str(result["world_size"]) for _, result in group)
            found = "one hash" if len(hashes) == 1 else f"{len(hashes)} different hashes"
            check = verdict("same_bits", len(hashes) - 1, 0, f"{found} at world sizes {sizes}")
            rows.append({"subject": " = ".join(run.label for run, _ in group)} | check)
        return rows

    def gate(self, experiment: str | None = None) -> None:
        """Raise if a check has failed, of one experiment or of the whole study."""
        failed = [
            f"{check['subject']}: {check['check']}: {check['detail']} "
            f"({check['value']:.3g}, over the limit of {check['limit']:g})"
            for check in self.checks()
            if not check["passed"]
            and (experiment is None or f" {experiment}/" in f" {check['subject']}")
        ]
        failed += [
            f"{run.label}: has no result for the study as it stands; "
            f"run Snakemake with --forcerun train_{run.experiment}"
            for run in self.study.runs
            if run.label not in self.results and experiment in (None, run.experiment)
        ]
        if failed:
            raise EveryrankError(f"these results cannot be trusted:{bullets(failed)}")

    def closing_lines(self) -> str:
        lines = []
        for run, result in self.finished[:_MOST_LINES]:
            metrics = result["metrics"]
            shown = ("train_loss", "test_loss", "test_accuracy", "test_perplexity")
            numbers = (f"{key} {metrics[key]:.4f}" for key in shown if key in metrics)
            lines.append(f"{run.label}: {', '.join(numbers)}")
        lines += [f"{run.label}: failed" for run in self.study.runs if self.status(run) == "failed"]
        for group in self.same_bits_groups()[:3]:
            lines += [
                f"{result['weights_sha256']}  {run.label}, world size {result['world_size']}"
                for run, result in group
            ]
        checks = self.checks()
        lines.append(f"{sum(check['passed'] for check in checks)} of {len(checks)} checks passed")
        return "\n".join([*lines, f"Report: {self.study.layout.report.absolute()}"])
