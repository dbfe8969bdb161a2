"""How Snakemake was started, from its documented flags and profiles.

A Snakefile is told neither the executor nor what was forced, and its `config` has lost the study
file's line numbers.
"""

import argparse
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from everyrank.study.document import parse_value, read_document

_RUN_NO_JOB = (
    "-n --dry-run --dryrun -S --summary -D --detailed-summary -l --list-rules --list-target-rules "
    "--d3dag --filegraph --unlock --delete-all-output --delete-temp-output --print-compilation"
)
_RUN_NO_JOB_AND_TAKE_A_VALUE = "--dag --rulegraph --lint --report --list-changes --archive"
_NAME_RULES_THAT_ARE_NO_TARGETS = "-U --until -O --omit-from -P --prioritize --allowed-rules"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("--snakefile", "-s")
    add("--directory", "-d")
    add("--executor", "-e")
    add("--profile", action="append")
    add("--workflow-profile", default="profiles/default")
    add("--configfile", "--configfiles", nargs="+")
    add("--config", "-C", nargs="*")
    add("--default-resources", "--default-res", nargs="*")
    add("--forcerun", "-R", nargs="*", default=[])
    add("--forceall", "-F", action="store_true")
    add("--force", "-f", action="store_true")
    add("--target-jobs", nargs="+")
    add(*_RUN_NO_JOB.split(), dest="only_looks", action="store_true")
    add(*_RUN_NO_JOB_AND_TAKE_A_VALUE.split(), dest="only_looks", nargs="?", const=True)
    # These matter only in that they may stand in one word with others, as in -pF.
    add("-p", "-k", "-t", "-v", dest="other", action="store_true")
    add("-c", "-j", "-T", "-q", dest="other", nargs="?")
    add(*_NAME_RULES_THAT_ARE_NO_TARGETS.split(), dest="other", nargs="+")
    return parser


def _profile(name: str, places: list[Path]) -> dict[str, Any]:
    for path in (place / name for place in places):
        if files := [path] if path.is_file() else sorted(path.glob("config*.yaml")):
            return read_document(files[-1])[0]
    return {}


def _pairs(given: dict[str, Any] | list[str] | None) -> dict[str, Any]:
    """A flag takes words such as `key=value`. A profile has those, or a mapping."""
    if isinstance(given, dict):
        return given
    return {key: parse_value(text) for key, _, text in (w.partition("=") for w in given or ())}


@dataclass(frozen=True)
class CommandLine:
    started_in: Path
    snakefile: str
    """The text of the one that was started."""
    config_files: list[Path]
    overrides: dict[str, Any]
    on_cluster: bool
    on_gpu: bool
    default_resources: dict[str, Any]
    words: list[str]
    """The targets, among the flags and values that are of no interest here."""
    forced: list[str]
    """Rules and files, or `*` for all."""
    runs_jobs: bool
    is_one_job: bool
    """Snakemake has started itself to run one job, as on a cluster's node."""

    @property
    def has_rules(self) -> bool:
        return bool(re.search(r"^\s*(use )?rule\b", self.snakefile, re.MULTILINE))

    @property
    def may_make_sources(self) -> bool:
        """Whether the user has rules of their own that write files."""
        theirs = r"""\boutput:|^module\b|include:(?!\s*(everyrank\.|"workflow/rules/))"""
        return not self.snakefile or bool(re.search(theirs, self.snakefile, re.MULTILINE))

    @property
    def passes_a_config(self) -> bool:
        passed = r"^(module\b|configfile:)"
        return not self.snakefile or bool(re.search(passed, self.snakefile, re.MULTILINE))

    @classmethod
    def read(cls, snakefile_folder: Path) -> "CommandLine":
        is_snakemake = re.search(r"snakemake(/__main__\.py)?$", sys.argv[0])  # Not its Python API.
        flags, words = _parser().parse_known_args(sys.argv[1:] if is_snakemake else [])
        start = Path(os.environ.get("PWD", "") if flags.directory else "").absolute()
        places = [start, platformdirs.user_config_path("snakemake")]
        places.append(platformdirs.site_config_path("snakemake"))
        names = flags.profile or [os.environ.get("SNAKEMAKE_PROFILE") or "none"]
        layers = [_profile(name, places) for name in names]
        layers.append(_profile(flags.workflow_profile, [start, snakefile_folder]))
        layers.append({key.replace("_", "-"): v for key, v in vars(flags).items() if v is not None})
        given = {key: value for layer in layers for key, value in layer.items()}
        files = given.get("configfile", [])
        snakefile = snakefile_folder / Path(flags.snakefile or "Snakefile").name
        defaults = [_pairs(layer.get("default-resources")) for layer in layers]
        return cls(
            started_in=start,
            snakefile=snakefile.read_text() if is_snakemake and snakefile.exists() else "",
            config_files=[start / name for name in ([files] if isinstance(files, str) else files)],
            overrides=_pairs(given.get("config")),
            on_cluster=given.get("executor", "local") not in ("local", "dryrun", "touch"),
            # In any layer, since a later one replaces the whole key.
            on_gpu=any(layer.get("device") == "cuda" for layer in defaults),
            default_resources=_pairs(given.get("default-resources")),
            words=words,
            forced=["*"] if flags.forceall else flags.forcerun + (words if flags.force else []),
            runs_jobs=not flags.only_looks,
            is_one_job=bool(flags.target_jobs),
        )
