for dataset in filter(pipeline.is_downloaded, pipeline.study.datasets):

    rule:
        name:
            f"download_{dataset}"
        output:
            touch(pipeline.stamp("download", dataset)),
        log:
            pipeline.log("download", dataset),
        localrule: True
        params:
            at=paths,
            dataset=dataset,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/download.py {params.at.study:q} "
            "{params.dataset:q} 2>&1 | tee {log:q}"


for dataset in filter(pipeline.is_read_in_parts, pipeline.study.datasets):

    rule:
        name:
            f"shard_{dataset}.part"
        input:
            [pipeline.stamp("download", dataset)] if pipeline.is_downloaded(dataset) else [],
            pipeline.source_of(dataset),
        output:
            temp(touch(pipeline.stamp("parts", dataset, "{part}"))),
        log:
            pipeline.log("parts", dataset, "{part}"),
        threads: pipeline.shard_threads
        resources:
            **pipeline.data_resources,
        params:
            at=paths,
            dataset=dataset,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/shard.py {params.at.study:q} "
            "{params.dataset:q} --part {wildcards.part} --cores {threads} 2>&1 | tee {log:q}"


for dataset in filter(pipeline.is_sharded, pipeline.study.datasets):

    rule:
        name:
            f"shard_{dataset}"
        input:
            [pipeline.stamp("download", dataset)] if pipeline.is_downloaded(dataset) else [],
            pipeline.source_of(dataset),
            pipeline.parts_of(dataset),
        output:
            touch(pipeline.stamp("shard", dataset)),
        log:
            pipeline.log("shard", dataset),
        threads: pipeline.shard_threads
        resources:
            **pipeline.data_resources,
        params:
            at=paths,
            dataset=dataset,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/shard.py {params.at.study:q} "
            "{params.dataset:q} --cores {threads} 2>&1 | tee {log:q}"
