for experiment in pipeline.study.experiments:

    rule:
        name:
            f"train_{experiment}"
        input:
            pipeline.made_from,
            # These have to come first, but repeating them is no reason to train again.
            ancient(pipeline.audit_of),
            ancient(pipeline.tokens_of),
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
            at=paths,
        shell:
            "exec {params.at.python:q} {params.at.scripts:q}/launch.py --ranks {resources.ranks} "
            "--device {resources.device} --nodes {resources.machines} --log {log:q} "
            "{params.at.scripts:q}/train.py {params.at.study:q} {wildcards.experiment:q} "
            "{wildcards.run:q}"

    for follow_up in pipeline.follow_ups(experiment):

        rule:
            name:
                f"{follow_up}_{experiment}"
            input:
                pipeline.stamp("train", "{experiment}", "{run}"),
            output:
                touch(pipeline.stamp(follow_up, "{experiment}", "{run}")),
            log:
                pipeline.log(follow_up, "{experiment}", "{run}"),
            wildcard_constraints:
                experiment=re.escape(experiment),
            resources:
                **pipeline.data_resources,
            params:
                at=paths,
                follow_up=follow_up,
            shell:
                "{params.at.python:q} {params.at.scripts:q}/follow_up.py {params.follow_up:q} "
                "{params.at.study:q} {wildcards.experiment:q} {wildcards.run:q} 2>&1 | tee "
                "{log:q}"

    if pipeline.tests_further(experiment):

        rule:
            name:
                f"also_test_{experiment}"
            input:
                pipeline.stamp("train", "{experiment}", "{run}"),
                pipeline.further_test_sets,
            output:
                touch(pipeline.stamp("also_test", "{experiment}", "{run}")),
            log:
                pipeline.log("also_test", "{experiment}", "{run}"),
            wildcard_constraints:
                experiment=re.escape(experiment),
            threads: pipeline.threads_of_one_rank
            resources:
                **pipeline.resources_of_one_rank(experiment),
            params:
                at=paths,
            shell:
                "exec {params.at.python:q} {params.at.scripts:q}/launch.py --ranks 1 --device "
                "{resources.device} --log {log:q} {params.at.scripts:q}/also_test.py "
                "{params.at.study:q} {wildcards.experiment:q} {wildcards.run:q}"
