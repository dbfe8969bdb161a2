import re
import sys
from types import SimpleNamespace

# A module's commands cannot see its globals, so these go in as a param. Snakemake does not compare
# an object between runs, and so nothing reruns when the checkout or the environment moves.
paths = SimpleNamespace(
    python=sys.executable, scripts=pipeline.scripts, study=pipeline.layout.snapshot
)
