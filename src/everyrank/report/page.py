"""Writes the tables and `report.html`, one file that opens offline."""

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from everyrank.data.sources.split_checks import SPLIT_CHECKS
from everyrank.report import previews
from everyrank.report.comparison import Comparison, comparisons_of
from everyrank.report.findings import Subjects, all_findings, joined
from everyrank.report.scoreboard import PaperTable
from everyrank.report.sections import experiment_section
from everyrank.report.significance import FEWEST_SEEDS
from everyrank.report.study_results import StudyResults
from everyrank.report.table_files import Tables, as_latex, as_markdown, cell_text, write_tables
from everyrank.report.tables import build_tables
from everyrank.utils.storage import Record, write_text

_REWRITTEN = (
    "plots/experiments/*/*.svg",
    "plots/data/*.svg",
    "tables/comparison-*.*",
    "tables/intervals-*.*",
)


def write_report(results: StudyResults) -> None:
    study, layout = results.study, results.study.layout
    tables, comparisons = build_tables(results), comparisons_of(results)
    for ours in _REWRITTEN:
        for outdated in layout.root.glob(ours):
            if outdated.suffix in (".svg", ".md", ".tex"):
                outdated.unlink(missing_ok=True)
    write_tables(tables, layout.tables)
    _write_paper_tables(results, comparisons, tables["summary"])
    page = _templates().get_template("report.html")
    text = page.render(
        **_verdict(results, tables),
        **_findings(all_findings(results, comparisons)),
        tables=tables,
        same_bits=results.same_bits_groups(),
        over_seeds=_over_seeds(tables["summary"]),
        datasets=[_dataset_section(results, name) for name in study.datasets],
        experiments=[
            experiment_section(results, tables, name, comparisons.get(name))
            for name in study.experiments
        ],
    )
    write_text(layout.report, text)


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("everyrank.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["cell"] = cell_text
    return templates


def _write_paper_tables(
    results: StudyResults, comparisons: dict[str, Comparison], summary: pd.DataFrame
) -> None:
    """In the summary, the table of the variants takes the place of their experiments' rows."""

    def write(name: str, table: PaperTable, rest: pd.DataFrame | None = None) -> None:
        texts = {"md": table.markdown(), "tex": table.latex()}
        for suffix, as_text in (("md", as_markdown), ("tex", as_latex)):
            below = "" if rest is None or rest.empty else f"\n{as_text(rest)}"
            write_text(results.study.layout.tables / f"{name}.{suffix}", texts[suffix] + below)

    comparisons = {name: found for name, found in comparisons.items() if found.has_variants}
    for name, comparison in comparisons.items():
        write(f"comparison-{name}", PaperTable([comparison]))
        write(f"intervals-{name}", PaperTable([comparison], with_intervals=True))
    if comparisons:
        others = summary[~summary["experiment"].isin(comparisons)].dropna(axis=1, how="all")
        write("summary", PaperTable(list(comparisons.values())), others)


def _verdict(results: StudyResults, tables: Tables) -> Record:
    checks, runs = tables["checks"], tables["runs"]
    passed, applies = checks["passed"].astype(bool), checks["applies"].astype(bool)
    words = passed.map({True: "passed", False: "FAILED"}).where(applies, "does not apply")
    in_words = checks.assign(passed=words).drop(columns="applies")
    in_words = in_words.rename(columns={"passed": "outcome"})
    unfinished = runs[~runs["status"].isin(["finished", "diverged"])]
    return {
        "checks_made": int(applies.sum()),
        "failed_checks": in_words[~passed],
        "passed_checks": in_words[passed & applies],
        "idle_checks": in_words[passed & ~applies].drop(columns=["value", "limit"]),
        "failed_jobs": results.failed_jobs,
        "kept": results.kept(),
        "unfinished": unfinished[["experiment", "run", "status", "steps_done"]],
        "unfinished_counts": unfinished["status"].value_counts().to_dict(),
        "unaudited": [name for name in results.study.datasets if name not in results.audits],
        "awaited": results.awaited,
    }


def _over_seeds(summary: pd.DataFrame) -> pd.DataFrame:
    shown = summary[summary["n"] > 1]
    texts = [
        f"{cell_text(low)} to {cell_text(high)}" if n >= FEWEST_SEEDS else "too few seeds"
        for n, low, high in zip(shown["n"], shown["ci_low"], shown["ci_high"], strict=True)
    ]
    return shown.drop(columns=["ci_low", "ci_high"]).assign(**{"95% interval": texts})


def _findings(found: Subjects) -> Record:
    shown = [{"subject": subject, **finding} for subject, finding in joined(found)]
    return {
        "errors": [f for f in shown if f["level"] == "error" and not f["allowed"]],
        "warnings": [f for f in shown if f["level"] == "warning" and not f["allowed"]],
        "allowed": [f for f in shown if f["allowed"]],
        "notes": [f for f in shown if f["level"] == "note"],
    }


def _dataset_section(results: StudyResults, name: str) -> Record:
    counts = pd.DataFrame(results.datasets.get(name, {}).get("class_counts") or {})
    preview = None
    if previews.is_readable(results, name):
        panel = previews.panel_of_dataset(results, name)
        preview = previews.for_page(panel, results.study.layout.plots / "data", name)
    return {
        "name": name,
        "preview": preview,
        "split_checks": pd.DataFrame(
            {
                "check": c["check"],
                "outcome": "passed" if c["passed"] else "FAILED",
                "detail": c["detail"],
            }
            for c in results.audits.get(name, {}).get("checks", ())
            if c["check"] in SPLIT_CHECKS
        ),
        "class_counts": counts.fillna(0).astype(int).rename_axis("class").reset_index(),
    }
