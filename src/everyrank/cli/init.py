"""`everyrank init`: a new study folder from the installed package."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from everyrank.utils.errors import StudyError, bullets
from everyrank.utils.installation import TEMPLATE
from everyrank.utils.progress import echo

_COPIED = ("config", "examples", "profiles", "workflow/profiles")
_SNAKEFILE = """\
import everyrank


# The rules stay in the installed package, so that upgrades reach them. Add your own below.
include: everyrank.SNAKEFILE


# The first rule is the default target.
rule whole_study:
    input:
        rules.all.input,
"""
_EXTRAS = {
    "quickstart": (("mlxtend", "music21"), "the quickstart's data"),
    "grpo": (("peft",), "GRPO, which the full study has"),
    "slurm": (("snakemake_executor_plugin_slurm",), "the Slurm profile"),
}


def init(folder: Path) -> None:
    if taken := [part for part in ("Snakefile", "gpu", *_COPIED) if (folder / part).exists()]:
        raise StudyError(f"{folder} already has {', '.join(taken)}. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "Snakefile").write_text(_SNAKEFILE)
    for part in _COPIED:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(TEMPLATE / part, folder / part, ignore=ignored)
    (folder / "gpu").symlink_to("workflow/profiles/gpu")
    echo(f"Made {folder}. In it, run the quickstart with: snakemake --cores 2")
    missing = [
        f"{extra} ({', '.join(modules)}), for {purpose}"
        for extra, (modules, purpose) in _EXTRAS.items()
        if not all(map(find_spec, modules))
    ]
    if missing:
        echo(f"These extras of everyrank are not installed:{bullets(missing)}")
