"""Where everything below the results folder lives."""

from dataclasses import dataclass
from pathlib import Path

STARTED_IN = "directory.txt"
"""Beside a study's copy: the working directory, where its relative paths begin."""


@dataclass(frozen=True)
class Layout:
    root: Path
    study_name: str = ""
    """Tells apart the studies that share this folder."""

    @property
    def snapshot(self) -> Path:
        """The study as the pipeline last started it, with all overrides applied."""
        return self.root / ("studies" if self.study_name else "") / self.study_name / "study.json"

    @property
    def links(self) -> Path:
        """Links to weights and shards, which rules can declare, and Snakemake may delete."""
        return self.root / "links"

    @property
    def pins(self) -> Path:
        return self.root / "pins.json"

    @property
    def tables(self) -> Path:
        return self.root / "tables"

    @property
    def plots(self) -> Path:
        return self.root / "plots"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def checksums(self) -> Path:
        return self.root / "stamps" / "checksums.json"

    @property
    def parsed_code(self) -> Path:
        return self.root / "stamps" / "code.json"

    @property
    def report_record(self) -> Path:
        """Says which records the report was made from."""
        return self.root / "tables" / "sources.json"

    def data(self, dataset: str) -> Path:
        return self.root / "data" / dataset

    def audit(self, dataset: str) -> Path:
        return self.root / "audits" / f"{dataset}.json"

    def run(self, experiment: str, run: str) -> Path:
        return self.root / "runs" / experiment / run

    def stamp(self, *parts: str) -> Path:
        return self.root.joinpath("stamps", *parts[:-1], f"{parts[-1]}.done")

    def log(self, *parts: str) -> Path:
        return self.root.joinpath("logs", *parts[:-1], f"{parts[-1]}.log")
