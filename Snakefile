from everyrank.workflow import Planner

# A default study applies only when no --configfile is given, so none of it leaks into another.
pipeline = Planner(workflow, config)


include: "workflow/rules/common.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/audit.smk"
include: "workflow/rules/tokens.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/verify.smk"
include: "workflow/rules/links.smk"


rule all:
    default_target: True
    input:
        pipeline.all_stamps(),
        pipeline.layout.report,
        pipeline.stamp("verify"),
