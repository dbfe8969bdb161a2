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
    shell:
        "{PYTHON:q} {SCRIPTS:q}/report.py {STUDY:q} 2>&1 | tee {log:q}"
