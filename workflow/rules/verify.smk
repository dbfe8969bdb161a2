# Runs only write their verdicts. These gates fail the pipeline, once the report can show why.
rule verify:
    input:
        pipeline.layout.report,
    output:
        touch(pipeline.stamp("verify")),
    log:
        pipeline.log("verify"),
    localrule: True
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
