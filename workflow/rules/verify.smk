# Runs only write their verdicts. These gates fail the pipeline, once the report can show why.
rule verify:
    input:
        rules.report.output,
    output:
        touch(pipeline.stamp("verify")),
    log:
        pipeline.log("verify"),
    localrule: True
    params:
        digest=pipeline.report_digest(),
    shell:
        "{PYTHON:q} {SCRIPTS:q}/verify.py {STUDY:q} 2>&1 | tee {log:q}"


for experiment in pipeline.study.experiments:

    rule:
        name:
            experiment
        input:
            pipeline.experiment_stamps(experiment),
        log:
            pipeline.log("verify", experiment),
        localrule: True
        params:
            experiment=experiment,
        shell:
            "{PYTHON:q} {SCRIPTS:q}/verify.py {STUDY:q} {params.experiment:q} 2>&1 | tee {log:q}"
