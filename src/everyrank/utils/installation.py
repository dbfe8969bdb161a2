"""Where this installation keeps its code and its workflow."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# A wheel carries the workflow inside the package; an editable install finds it in the checkout.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent.parent
SCRIPTS = TEMPLATE / "scripts"
SNAKEFILE = str(TEMPLATE / "Snakefile")
