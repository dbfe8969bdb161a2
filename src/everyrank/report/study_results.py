"""Gathers the records that are current for a study, with their checks and findings."""

from collections import defaultdict
from dataclasses import dataclass, field

from everyrank.data.mixtures import read_dataset
from everyrank.report.activity import Activity, activity_of
from everyrank.study import divergence
from everyrank.study.run_folder import has_diverged
from everyrank.study.schema import Run, Study
from everyrank.study.state import StudyState
from everyrank.utils import migrations
from everyrank.utils.checks import check_result
from everyrank.utils.errors import EveryrankError, bullets
from everyrank.utils.findings import Finding, findings_of
from everyrank.utils.storage import Record, read_record

_NOT_ARITHMETIC = ("git_commit", "everyrank", "backend")


def _with_further_test(result: Record, dataset: str, record: Record) -> Record:
    further = [f | {"message": f"on {dataset}, {f['message']}"} for f in findings_of(record)]
    findings = [*result.get("findings", ()), *further]
    return result | {"metrics": result["metrics"] | record["metrics"], "findings": findings}


@dataclass
class StudyResults:
    """Records made with other settings, data or code than the study's are left out."""

    study: Study
    datasets: dict[str, Record]
    audits: dict[str, Record]
    runs: dict[str, Record]
    """By run label, with the scores of `also_test_on` among the metrics."""
    state: StudyState
    failed_jobs: list[str] = field(default_factory=list)
    """The jobs that the last invocation of the pipeline left undone, if it failed."""
    resume_digests: dict[str, str] = field(default_factory=dict)
    """Of the runs without a result, by label. They tell which checkpoints are current."""
    awaited: list[str] = field(default_factory=list)
    """The jobs that have yet to follow a finished run."""
    diverged: dict[str, Record] = field(default_factory=dict)
    """The trials of a search that have ended without weights."""

    @classmethod
    def gather(cls, study: Study, state: StudyState | None = None) -> "StudyResults":
        state = state or StudyState(study)
        datasets = {name: found for name in study.datasets if (found := state.dataset(name))}
        audits = {name: found for name in study.datasets if (found := state.audit(name))}
        results = {run.label: found for run in study.runs if (found := state.result(run))}
        diverged = {k: results.pop(k) for k, found in list(results.items()) if has_diverged(found)}
        follow_ups = {
            f"{name} for {run.label}": state.follow_up(run, name)
            for run in study.runs
            if run.label in results
            for name in run.settings.follow_ups()
        }
        for run in study.runs:
            for name in run.settings.also_test_on if run.label in results else ():
                follow_ups[f"the test on {name} for {run.label}"] = state.further_test(run, name)
                if record := state.further_test(run, name):
                    results[run.label] = _with_further_test(results[run.label], name, record)
        resume_digests = {
            run.label: provenance.resume_digest
            for run in study.runs
            if run.label not in results
            and run.folder.exists()
            and (provenance := state.provenance(run))
        }
        awaited = [job for job, record in follow_ups.items() if record is None]
        return cls(study, datasets, audits, results, state, [], resume_digests, awaited, diverged)

    def dataset_of(self, run: Run) -> Record:
        """Return the record of the data that a finished run trained on, which may be a fold."""
        return read_dataset(self.state.data_of(run), run.settings.dataset)

    @property
    def finished(self) -> list[tuple[Run, Record]]:
        return [(run, self.runs[run.label]) for run in self.study.runs if run.label in self.runs]

    def has_ended(self, run: Run) -> bool:
        return run.label in self.runs or run.label in self.diverged

    def activity(self, run: Run) -> Activity:
        return activity_of(self.study.layout, run.experiment, run.name)

    def status(self, run: Run) -> str:
        if run.label in self.runs:
            return "finished"
        if run.label in self.diverged:
            return "diverged"
        activity = self.activity(run)
        # Once the pipeline has failed, a job's last signs of life are no reason for hope.
        if activity.is_alive and not self.failed_jobs:
            return "running"
        return "not run" if activity.state == "not run" else "failed"

    def same_bits_groups(self) -> list[list[tuple[Run, Record]]]:
        """Return the sets of `exact` runs that differ in nothing that may change their weights."""
        groups = defaultdict(list)
        for run, result in self.finished:
            if run.settings.strategy_spec.is_exact:
                machine = {
                    k: v for k, v in result["environment"].items() if k not in _NOT_ARITHMETIC
                }
                groups[result["resume_digest"], str(machine)].append((run, result))
        return [group for group in groups.values() if len(group) > 1]

    def checks(self) -> list[Record]:
        rows = [
            {"subject": subject} | migrations.check(check)
            for subject, record in (*self.audits.items(), *self.runs.items())
            for check in record["checks"]
        ]
        for group in self.same_bits_groups():
            subject = " = ".join(run.label for run, _ in group)
            rows.append({"subject": subject} | _same_bits(group))
        return rows

    def faults(self, experiment: str | None = None) -> list[str]:
        """Return the failed checks and missing results, of one experiment or of the study."""
        failed = [
            f"{check['subject']}: {check['check']}: {check['detail']} "
            f"({check['value']:.3g}, over the limit of {check['limit']:g})"
            for check in self.checks()
            if not check["passed"]
            and (experiment is None or f" {experiment}/" in f" {check['subject']}")
        ]
        failed += [
            f"{subject}: {finding['message']} [{finding['code']}]"
            for subject, finding in self.findings()
            if finding["level"] == "error" and not finding["allowed"]
            if experiment is None or subject.startswith(f"{experiment}/")
        ]
        return failed + [
            f"{run.label}: has no result for the study as it stands now; if its code or data "
            "changed while the pipeline ran, run the same command again"
            for run in self.study.runs
            if not self.has_ended(run) and experiment in (None, run.experiment)
        ]

    def gate(self, experiment: str | None = None) -> None:
        if faults := self.faults(experiment):
            raise EveryrankError(f"these results cannot be trusted:{bullets(faults)}")

    def kept(self) -> list[str]:
        """Say which results stand only because of `everyrank keep`."""
        return [
            f"{run.label} was kept on {use['time'][:10]}, in spite of {'; '.join(use['changes'])}"
            for run, result in self.finished
            for use in result.get("kept", [])
        ]

    def findings(self) -> list[tuple[str, Finding]]:
        """Return what the jobs have stored, with `allow` as the study has it now."""
        datasets = self.study.datasets
        records = [
            (n, r, datasets[n].allow) for n, r in (*self.datasets.items(), *self.audits.items())
        ]
        records += [(run.label, result, run.settings.allow) for run, result in self.finished]
        records += [(label, result, ()) for label, result in self.diverged.items()]
        found = (
            (subject, finding | {"allowed": finding["code"] in allow})
            for subject, record, allow in records
            for finding in findings_of(record)
        )
        # An audit repeats some findings of its dataset.
        return list(
            {(name, *finding.values()): (name, finding) for name, finding in found}.values()
        )


def _same_bits(group: list[tuple[Run, Record]]) -> Record:
    by_hash: dict[str, Run] = {}
    for run, result in group:
        by_hash.setdefault(result["weights_sha256"], run)
    histories = {tuple(result.get("world_sizes", [result["world_size"]])) for _, result in group}
    tensor_ranks = [run.settings.tensor_parallel for run, _ in group]
    sizes = ", ".join(str(result["world_size"]) for _, result in group)
    found = "one hash" if len(by_hash) == 1 else f"{len(by_hash)} different hashes"
    detail, applies = f"{found} at world sizes {sizes}", len(histories) > 1
    if len(set(tensor_ranks)) > 1:
        detail, applies = (
            f"{detail}, with tensor_parallel {', '.join(map(str, tensor_ranks))}",
            True,
        )
    if len(by_hash) > 1:
        first, second, *_ = (run.folder / "steps.json" for run in by_hash.values())
        steps = (read_record(path, "steps")["steps"] for path in (first, second))
        detail += f"; {divergence.summary(*steps)}"
    elif not applies:
        detail += "; the runs really had one world size, so there was nothing to compare"
    return check_result("same_bits", len(by_hash) - 1, 0, detail, applies=applies)
