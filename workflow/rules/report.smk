rule publish_results:
    """Show this study's stored work in results/runs, results/data and results/audits."""
    input:
        stored=pipeline.all_outputs(),
        note=pipeline.if_other_work_is_shown,
    output:
        pipeline.layout.current,
    log:
        pipeline.log("publish"),
    localrule: True
    params:
        at=paths,
    shell:
        "{params.at.python:q} {params.at.scripts:q}/publish.py {params.at.study:q} 2>&1 | tee "
        "{log:q}"


rule report:
    """Turn the records into the tables, the plots and the report."""
    input:
        shown=pipeline.layout.current,
        note=pipeline.if_report_is_of_other_work,
    output:
        report(str(pipeline.layout.report), caption="../report/study.rst", category="Report"),
        [
            report(path, caption="../report/table.rst", category="Tables")
            for path in pipeline.tables()
        ],
    log:
        pipeline.log("report"),
    localrule: True
    params:
        at=paths,
    shell:
        "{params.at.python:q} {params.at.scripts:q}/report.py {params.at.study:q} 2>&1 | tee "
        "{log:q}"


rule verify:
    """Fail if a check has failed. It comes after the report, which shows why."""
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

    rule one_experiment:
        """Train one experiment, and fail if one of its checks has failed."""
        name:
            experiment
        input:
            pipeline.outputs_of(experiment),
        log:
            pipeline.log("verify", experiment),
        localrule: True
        params:
            at=paths,
            experiment=experiment,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/verify.py {params.at.study:q} "
            "{params.experiment:q} 2>&1 | tee {log:q}"
