# Each dataset has rules of its own, so that `shard_digits` is a target.
for dataset, settings in pipeline.study.datasets.items():
    if pipeline.is_downloaded(dataset):

        rule download:
            """Fetch a dataset's files into the download cache, and check them."""
            name:
                f"download_{dataset}"
            output:
                touch(pipeline.downloaded(dataset)),
            log:
                pipeline.log("download", dataset),
            localrule: True
            params:
                at=paths,
                dataset=dataset,
            shell:
                "{params.at.python:q} {params.at.scripts:q}/download.py {params.at.study:q} "
                "{params.dataset:q} 2>&1 | tee {log:q}"

    if settings.is_read_in_parts:

        rule shard_part:
            """Read and check one part of a large source."""
            name:
                f"shard_{dataset}.part"
            input:
                pipeline.source(dataset),
            output:
                temp(touch(pipeline.part(dataset, dataset, "{part}"))),
            log:
                pipeline.log("parts", dataset, "{part}"),
            wildcard_constraints:
                part=r"\d+-of-\d+",
            threads: pipeline.requests.shard_threads
            resources:
                **pipeline.requests.data,
            params:
                at=paths,
                dataset=dataset,
            shell:
                "{params.at.python:q} {params.at.scripts:q}/shard.py {params.at.study:q} "
                "{params.dataset:q} --part {wildcards.part} --cores {threads} 2>&1 | tee {log:q}"

    if pipeline.is_sharded(dataset):

        rule shard:
            """Split a source's samples, and write them as shards beside their record."""
            name:
                f"shard_{dataset}"
            input:
                source=pipeline.source(dataset),
                parts=pipeline.parts(dataset) if settings.is_read_in_parts else [],
                note=pipeline.if_shards_are_outdated(dataset),
            output:
                # results/store/data/KEY/DATASET/dataset.json
                update(pipeline.manifest(dataset)),
            log:
                pipeline.log("shard", dataset),
            threads: pipeline.requests.shard_threads
            resources:
                **pipeline.requests.data,
            params:
                at=paths,
                dataset=dataset,
                flags=pipeline.shard_flags(dataset),
            shell:
                "{params.at.python:q} {params.at.scripts:q}/shard.py {params.at.study:q} "
                "{params.dataset:q} --key {params.flags.key} --cores {threads} "
                "{params.flags.force} 2>&1 | tee {log:q}"

    rule audit:
        """Count every sample through DataLoaders on several ranks."""
        name:
            f"audit_{dataset}"
        input:
            shards=(
                pipeline.manifest(dataset)
                if pipeline.is_sharded(dataset)
                else pipeline.source(dataset)
            ),
            note=pipeline.if_shards_are_damaged(dataset),
        output:
            # results/store/audits/DATASET/KEY.json
            pipeline.audit(dataset),
        log:
            pipeline.log("audit", dataset),
        threads: settings.audit.world_size
        resources:
            **pipeline.requests.data,
        params:
            at=paths,
            dataset=dataset,
            key=pipeline.plan.audit_keys[dataset],
            ranks=settings.audit.world_size,
        shell:
            "exec {params.at.python:q} {params.at.scripts:q}/launch.py --log {log:q} "
            "torchrun --nproc-per-node {params.ranks} {params.at.scripts:q}/audit.py "
            "{params.at.study:q} {params.dataset:q} --key {params.key}"
