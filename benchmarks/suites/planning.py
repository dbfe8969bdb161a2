"""A `snakemake` call that has nothing to do, after a study like the quickstart has run."""

import sys
import time
from argparse import Namespace
from pathlib import Path

import yaml
from common import SCRIPTS, output_of, write_study

from suites import Race, Rival

_CALLS = 3


def races(folder: Path, options: Namespace) -> list[Race]:
    quickstart = yaml.safe_load((SCRIPTS.parent / "config/quickstart.yaml").read_text())
    brief = {"steps": 1, "epochs": None, "max_test_samples": 1}
    experiments = {name: given | brief for name, given in quickstart["experiments"].items()}
    study = write_study(folder, quickstart["datasets"], experiments)
    (folder / "Empty").write_text("")

    def snakemake(*arguments: object) -> None:
        program = Path(sys.executable).with_name("snakemake")
        output_of(list(map(str, [program, "--cores", 2, *arguments])), folder)

    def calls_a_second(*arguments: object) -> float:
        started = time.perf_counter()
        for _ in range(_CALLS):
            snakemake(*arguments)
        return _CALLS / (time.perf_counter() - started)

    ours = ["--snakefile", SCRIPTS.parent / "Snakefile", "--configfile", study]
    snakemake(*ours)
    empty = Rival("an empty Snakefile", lambda: calls_a_second("--snakefile", "Empty"))
    return [Race("Nothing to do", "calls/s", lambda: calls_a_second(*ours), [empty])]
