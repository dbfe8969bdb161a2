for experiment, runs in pipeline.study.experiments.items():

    rule:
        name:
            f"train_{experiment}"
        input:
            pipeline.made_from,
            # The audit has to pass first, but repeating it is no reason to train again.
            ancient(pipeline.audit_of),
        output:
            # Only a stamp: Snakemake deletes outputs, and a run outlives a failed rerun.
            touch(pipeline.stamp("train", "{experiment}", "{run}")),
        log:
            pipeline.log("train", "{experiment}", "{run}"),
        wildcard_constraints:
            experiment=re.escape(experiment),
        threads: pipeline.threads
        resources:
            # Ranks are a resource: Snakemake lowers `threads` to --cores, and a param would
            # rerun `world_size: auto` whenever --cores changes.
            **pipeline.train_resources(experiment),
        params:
            digest=pipeline.run_digest,
        shell:
            "exec {PYTHON:q} {SCRIPTS:q}/launch.py --ranks {resources.ranks} "
            "--device {resources.device} --nodes {resources.machines} --log {log:q} "
            "{SCRIPTS:q}/train.py {STUDY:q} {wildcards.experiment:q} {wildcards.run:q}"

    if any(map(pipeline.makes_music, runs.values())):

        rule:
            name:
                f"generate_{experiment}"
            input:
                pipeline.stamp("train", "{experiment}", "{run}"),
            output:
                touch(pipeline.stamp("generate", "{experiment}", "{run}")),
            log:
                pipeline.log("generate", "{experiment}", "{run}"),
            wildcard_constraints:
                experiment=re.escape(experiment),
            resources:
                **pipeline.data_resources,
            params:
                digest=pipeline.music_digest,
            shell:
                "{PYTHON:q} {SCRIPTS:q}/generate.py {STUDY:q} {wildcards.experiment:q} "
                "{wildcards.run:q} 2>&1 | tee {log:q}"
