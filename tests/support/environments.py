"""New virtual environments that borrow packages, since installing torch takes minutes."""

import sys
from importlib.metadata import distribution

from helpers import run
from packaging.requirements import Requirement


def _with_dependencies(requirement):
    yield (found := distribution(requirement.name))
    extras = [{"extra": extra} for extra in ("", *requirement.extras)]
    for needed in map(Requirement, found.requires or ()):
        if not needed.marker or any(map(needed.marker.evaluate, extras)):
            yield from _with_dependencies(needed)


def environment_with(folder, *packages):
    """The links lie outside the environment, where its pip changes nothing."""
    run(sys.executable, "-m", "venv", folder)
    (borrowed := folder.with_name(f"{folder.name}-borrowed")).mkdir()
    needed = {d.name: d for name in packages for d in _with_dependencies(Requirement(name))}
    tops = {file.parts[0]: found for found in needed.values() for file in found.files}
    for top in tops.keys() - {".."}:
        (borrowed / top).symlink_to(tops[top].locate_file(top))
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"{borrowed}\n")
