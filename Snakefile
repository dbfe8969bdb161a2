import re
import sys
from types import SimpleNamespace

from everyrank.workflow import Planner

# Reads the study, and works out the key of each dataset and run.
pipeline = Planner(workflow, config, study="config/quickstart.yaml", gpu_study="config/study.yaml")
results = pipeline.layout.root

# A module's commands cannot see its globals, so these go in as a param.
paths = SimpleNamespace(
    python=sys.executable, scripts=pipeline.scripts, study=pipeline.layout.snapshot
)


include: "workflow/rules/data.smk"
include: "workflow/rules/tokens.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/links.smk"


rule all:
    """Train and report the whole study, and pass its checks."""
    default_target: True
    input:
        pipeline.layout.report,
        pipeline.stamp("verify"),


onsuccess:
    pipeline.conclude(failed=False)


onerror:
    pipeline.conclude(failed=True)
