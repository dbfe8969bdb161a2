for dataset, settings in pipeline.study.datasets.items():

    rule:
        name:
            f"audit_{dataset}"
        input:
            [pipeline.stamp("shard", dataset)]
            if pipeline.is_sharded(dataset)
            else pipeline.source_of(dataset),
        output:
            touch(pipeline.stamp("audit", dataset)),
        log:
            pipeline.log("audit", dataset),
        threads: settings.audit.world_size
        resources:
            **pipeline.data_resources,
        params:
            dataset=dataset,
            ranks=settings.audit.world_size,
        shell:
            "exec {PYTHON:q} {SCRIPTS:q}/launch.py --ranks {params.ranks} --log {log:q} "
            "{SCRIPTS:q}/audit.py {STUDY:q} {params.dataset:q}"
