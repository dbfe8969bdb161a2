"""What the Snakemake rules need to know, so that they hold no logic themselves."""

from everyrank.exports import on_first_use

_PUBLIC = {"Planner": "everyrank.pipeline.planner", "Pipeline": "everyrank.released.workflow"}
__getattr__ = on_first_use(__name__, _PUBLIC)
