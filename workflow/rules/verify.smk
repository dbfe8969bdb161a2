# Runs only write their verdicts. These gates fail the pipeline, once the report can show why.
rule verify:
    input:
        pipeline.layout.report,
    output:
        touch(pipeline.stamp("verify")),
    log:
        pipeline.log("verify"),
    localrule: True
    params:
        at=paths,
    shell:
        "{params.at.python:q} {params.at.scripts:q}/verify.py {params.at.study:q} 2>&1 | tee "
        "{log:q}"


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
            at=paths,
            experiment=experiment,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/verify.py {params.at.study:q} "
            "{params.experiment:q} 2>&1 | tee {log:q}"
