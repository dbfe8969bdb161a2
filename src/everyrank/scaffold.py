"""`everyrank init`: a new study folder from the installed package."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from everyrank.errors import StudyError, bullets
from everyrank.progress import say

_PARTS = ("Snakefile", "workflow", "scripts", "config", "examples")
_EXTRAS = {
    "quickstart": (("mlxtend", "music21"), "the quickstart's data"),
    "grpo": (("peft",), "GRPO, which the full study has"),
    "slurm": (("snakemake_executor_plugin_slurm",), "the Slurm profile"),
}


def init(folder: Path) -> None:
    package = Path(__file__).parent
    # A wheel carries these inside the package; an editable install finds them in the checkout.
    template = package / "template" if (package / "template").is_dir() else package.parent.parent
    if taken := [part for part in (*_PARTS, "gpu") if (folder / part).exists()]:
        raise StudyError(f"{folder} already has {', '.join(taken)}. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(template / "Snakefile", folder / "Snakefile")
    for part in _PARTS[1:]:
        shutil.copytree(
            template / part, folder / part, ignore=shutil.ignore_patterns("__pycache__")
        )
    (folder / "gpu").symlink_to("workflow/profiles/gpu")
    say(f"Made {folder}. In it, run the quickstart with: snakemake --cores 2")
    missing = [
        f"{extra} ({', '.join(modules)}), for {purpose}"
        for extra, (modules, purpose) in _EXTRAS.items()
        if not all(map(find_spec, modules))
    ]
    if missing:
        say(f"These extras of everyrank are not installed:{bullets(missing)}")
