"""The C++ compiler that `torch.compile` uses. Planning looks for it without importing torch."""

import os
import shutil
import subprocess

from everyrank.utils.errors import StudyError


def compiler_version() -> str:
    """Return the first line of its `--version`, or raise `StudyError` if there is no compiler."""
    name = os.environ.get("CXX", "g++")
    if not (path := shutil.which(name)):
        raise StudyError(
            f"compile needs a C++ compiler, and {name} is not on PATH. Install it, name another "
            "in CXX, or remove compile"
        )
    return subprocess.check_output([path, "--version"], text=True).partition("\n")[0]
