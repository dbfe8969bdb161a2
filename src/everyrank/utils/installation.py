"""Where this installation keeps its code and its workflow, and which version it is.

The build backend runs this file for the version, so it may import only the standard library.
"""

import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
IS_WHEEL = (PACKAGE / "template").is_dir()
# A wheel carries the workflow inside the package; an editable install finds it in the checkout.
TEMPLATE = PACKAGE / "template" if IS_WHEEL else PACKAGE.parent.parent
SCRIPTS = TEMPLATE / "scripts"
SNAKEFILE = str(TEMPLATE / "Snakefile")
"""The path of the installed rules, for `include:` or `module:` in a Snakefile of your own."""
_SERIES = "0.2"


def is_users_file(file: str) -> bool:
    """Whether a source file belongs neither to Python, nor to a library, nor to everyrank."""
    folders = (sys.prefix, sys.base_prefix, PACKAGE, SCRIPTS)
    is_installed = file.startswith(("<", *(f"{folder}/" for folder in folders)))
    return bool(file) and not is_installed and "-packages/" not in file


def git(*arguments: str, folder: Path | None = None) -> str:
    """Return what git prints, or nothing without git or outside a repository."""
    if shutil.which("git") is None:
        return ""
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    return done.stdout.strip()


@cache
def version() -> str:
    """Such as `0.2.131+g1a2b3c4`: the count of commits, the last one, and `.dirty` after edits."""
    if IS_WHEEL:
        return metadata.version("everyrank")
    count = git("rev-list", "--count", "HEAD", folder=TEMPLATE)
    if not (count and (TEMPLATE / ".git").exists()):
        return f"{_SERIES}.0+unknown"
    commit = git("describe", "--always", "--dirty=.dirty", "--exclude=*", folder=TEMPLATE)
    return f"{_SERIES}.{count}+g{commit}"
