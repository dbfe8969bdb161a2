"""Where everything below the results folder lives."""

from dataclasses import dataclass
from pathlib import Path

KEY_LENGTH = 12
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
    def store(self) -> Path:
        """All finished work, each piece under the key of what it was made from."""
        return self.root / "store"

    @property
    def current(self) -> Path:
        """Says whose work `runs/`, `data/` and `audits/` show."""
        return self.root / "current.json"

    def stored_data(self, dataset: str, key: str) -> Path:
        return self.store / "data" / key / dataset

    def stored_audit(self, dataset: str, key: str) -> Path:
        return self.store / "audits" / dataset / f"{key}.json"

    def stored_run(self, experiment: str, run: str, key: str) -> Path:
        return self.store / "runs" / experiment / run / key

    def run_folders(self) -> list[Path]:
        return sorted([*self.root.glob("runs/*/*/"), *self.root.glob("trials/*/*/")])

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

    def training_log(self, experiment: str, run: str) -> Path | None:
        """Return that of the run's last job. Each key has its own."""
        logs = self.log("train", experiment, run, "any").parent.glob("*.log")
        return max(logs, key=lambda path: path.stat().st_mtime_ns, default=None)
