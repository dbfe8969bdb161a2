"""Writes the tables and `report.html`, one file that opens offline."""

import shlex

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from everyrank.report import plots, previews
from everyrank.report.evidence import Evidence
from everyrank.report.summary import group_of
from everyrank.report.table_files import cell_text, write_tables
from everyrank.report.tables import build_tables
from everyrank.storage import Record, write_record, write_text

Tables = dict[str, pd.DataFrame]
_NOT_CURVES = ("experiment", "run", "group", "step", "epoch", "rows", "count", "lr")
_NOT_CURVE_ENDINGS = ("_samples", "_count", "_perplexity", "_ci_low", "_ci_high")
_MOST_NAMED = 6


def _best_groups(runs: pd.DataFrame, groups: dict[str, str]) -> list[str]:
    """Return the sweep groups that curves tell apart: all, or the best of many."""
    present = runs.dropna(axis="columns", how="all")
    metric = next(key for key in ("test_loss", "test_accuracy", "train_loss") if key in present)
    means = runs.groupby(runs["run"].map(groups), sort=False)[metric].mean()
    best = means.sort_values(ascending=metric != "test_accuracy").index[:_MOST_NAMED]
    return [group for group in means.index if group in best]


def _experiment(evidence: Evidence, tables: Tables, name: str) -> Record:
    """Curves cover all runs; the other figures show the one with the most ranks."""
    layout = evidence.study.layout
    own = {key: t[t["experiment"] == name] for key, t in tables.items() if "experiment" in t}
    finished = [(run, result) for run, result in evidence.finished if run.experiment == name]
    files = [str(file) for file in evidence.study.files]
    command = ["snakemake", "--cores", "all", name, "--forcerun", f"train_{name}", "--configfile"]
    if evidence.study.document.get("device") == "cuda":
        command[1:1] = ["--profile", "gpu"]
    section: Record = {"name": name, "command": shlex.join([*command, *files]), "shown": None}
    if not finished:
        return section
    run, result = max(finished, key=lambda pair: pair[1]["world_size"])
    figures = {}
    groups = {r.name: ", ".join(f"{k} {v}" for k, v in group_of(r).items()) for r, _ in finished}
    named = _best_groups(own["runs"], groups)
    for table in ("steps", "evaluations"):
        frame = own[table].dropna(axis="columns", how="all")
        frame = frame.assign(group=own[table]["run"].map(groups))
        for column in frame.select_dtypes("number"):
            if column not in _NOT_CURVES and not column.endswith(_NOT_CURVE_ENDINGS):
                figures[column] = plots.curves(frame, column, named)
    ranks, parameters = (own[t][own[t]["run"] == run.name] for t in ("ranks", "parameters"))
    figures["time of each rank"] = plots.balance(ranks)
    folder = layout.plots / "experiments" / name
    panels = [previews.for_page(p, folder, p.title) for p in previews.panels_of_run(evidence, run)]
    images = {title: plots.embed(figure, folder, title) for title, figure in figures.items()}
    return section | {
        "shown": run.label,
        "has_grey_curves": len(set(groups.values())) > len(named),
        "figures": images | {p["title"]: p["figure"] for p in panels if p["figure"]},
        "panels": [panel for panel in panels if not panel["figure"]],
        "ranks": ranks.drop(columns=["experiment", "run"]),
        "parameters": parameters.drop(columns=["experiment", "run"]),
        "is_split": bool((parameters["placement"] != "Replicate").any()),
        "provenance": result["environment"]
        | {key: result[key] for key in ("data_fingerprint", "source_digest", "weights_sha256")},
    }


def write_report(evidence: Evidence) -> None:
    study, tables = evidence.study, build_tables(evidence)
    write_tables(tables, study.layout.tables)
    for ours in ("experiments/*/*.svg", "data/*.svg"):
        for outdated in study.layout.plots.glob(ours):
            outdated.unlink()
    templates = Environment(
        loader=PackageLoader("everyrank.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["cell"] = cell_text
    passed, runs = tables["checks"]["passed"].astype(bool), tables["runs"]
    applies = tables["checks"]["applies"].astype(bool)
    words = passed.map({True: "passed", False: "FAILED"}).where(applies, "does not apply")
    in_words = tables["checks"].assign(passed=words).drop(columns="applies")
    page = templates.get_template("report.html").render(
        tables=tables | {"checks": in_words},
        checks_made=int(applies.sum()),
        failed_jobs=evidence.failed_jobs,
        kept=evidence.kept(),
        failed_checks=in_words[~passed],
        unfinished=runs.loc[runs["status"] != "finished", ["experiment", "run", "status"]],
        unaudited=[name for name in study.datasets if name not in evidence.audits],
        same_bits=evidence.same_bits_groups(),
        warnings=[f"{n}: {w}" for n, audit in evidence.audits.items() for w in audit["warnings"]],
        previews={
            name: previews.for_page(
                previews.panel_of_dataset(evidence, name), study.layout.plots / "data", name
            )
            for name in study.datasets
            if previews.is_readable(evidence, name)
        },
        experiments=[_experiment(evidence, tables, name) for name in study.experiments],
    )
    write_text(study.layout.report, page)
    digest = None if evidence.failed_jobs else evidence.digest
    write_record(study.layout.report_record, "report", {"digest": digest})
