"""What the Snakemake rules need to know, so that they hold no logic themselves."""

from everyrank.utils.lazy import lazy_exports

_PUBLIC = {"Planner": "everyrank.workflow.planner"}
__getattr__ = lazy_exports(__name__, _PUBLIC)
