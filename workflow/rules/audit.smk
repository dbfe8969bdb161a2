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
            at=paths,
            dataset=dataset,
            ranks=settings.audit.world_size,
        shell:
            "exec {params.at.python:q} {params.at.scripts:q}/launch.py --ranks {params.ranks} "
            "--log {log:q} {params.at.scripts:q}/audit.py {params.at.study:q} {params.dataset:q}"
