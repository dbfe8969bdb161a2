from everyrank.pipeline import Pipeline

# A default applies only when no --configfile is given, so none of it leaks into a study.
pipeline = Pipeline(
    workflow, default_study="config/quickstart.yaml", default_gpu_study="config/study.yaml"
)


include: "workflow/rules/common.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/audit.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/verify.smk"


rule all:
    default_target: True
    input:
        pipeline.all_stamps(),
        rules.report.output,
        rules.verify.output,
