rule report:
    input:
        pipeline.all_stamps(),
    output:
        str(pipeline.layout.report),
        pipeline.tables(),
    log:
        pipeline.log("report"),
    localrule: True
    params:
        digest=pipeline.report_digest(),
    shell:
        "{PYTHON:q} {SCRIPTS:q}/report.py {STUDY:q} 2>&1 | tee {log:q}"
