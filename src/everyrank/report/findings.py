"""The `findings` table, and the lines in which the page and the pipeline's last words show it."""

from collections import defaultdict

from everyrank.data.sources.causes import abridged
from everyrank.report.comparison import NO_WINNER, Comparison
from everyrank.report.study_results import StudyResults
from everyrank.utils.findings import Finding
from everyrank.utils.findings.training import COMPARISON

Subjects = list[tuple[str, Finding]]
"""Findings, each with the dataset, run or experiment that it is about."""


def all_findings(results: StudyResults, comparisons: dict[str, Comparison]) -> Subjects:
    of_comparisons = [
        (name, COMPARISON.finding(caveat.in_full, results.study.runs_of(name)[0].settings.allow))
        for name, comparison in comparisons.items()
        for caveat in comparison.caveats
        if comparison.has_variants or caveat is NO_WINNER
    ]
    winners = (choice.group for found in comparisons.values() for choice in found.choices)
    losers = {run.label for run in results.study.runs if run.searched}
    losers -= {run.label for group in winners for run in group.runs}
    # A search is meant to try settings that fail.
    stored: Subjects = [
        (name, own | {"level": "note"} if name in losers and own["level"] == "warning" else own)
        for name, own in results.findings()
    ]
    return stored + of_comparisons


def joined(findings: Subjects) -> Subjects:
    """Give each finding once, with all its subjects."""
    subjects = defaultdict(list)
    for subject, finding in findings:
        subjects[tuple(finding.items())].append(subject)
    return [(abridged(names), Finding(**dict(items))) for items, names in subjects.items()]  # type: ignore[typeddict-item]
