rule report:
    input:
        pipeline.all_stamps(),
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
