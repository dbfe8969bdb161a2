# Each experiment has rules of its own, so that `--forcerun train_cnn` names one.
for experiment, runs in pipeline.study.experiments.items():

    rule train:
        """Train one run under torchrun, from its newest checkpoint."""
        name:
            f"train_{experiment}"
        input:
            audits=pipeline.audits_of,
            tokens=pipeline.tokens_of,
            shards=pipeline.shards_of,
            earlier=lambda wildcards: pipeline.earlier_runs(pipeline.run(wildcards)),
            note=pipeline.if_weights_are_damaged,
        output:
            # The weights lie beside it. Snakemake may delete an output, so they are none.
            update(f"{results}/store/runs/{{experiment}}/{{run}}/{{key}}/result.json"),
        log:
            pipeline.log("train", "{experiment}", "{run}", "{key}"),
        wildcard_constraints:
            experiment=re.escape(experiment),
        threads: pipeline.requests.train_threads
        resources:
            # Ranks are a resource, because Snakemake lowers `threads` to --cores.
            **pipeline.requests.train(experiment),
        params:
            at=paths,
            flags=pipeline.train_flags,
        shell:
            "exec {params.at.python:q} {params.at.scripts:q}/launch.py --device {resources.device} "
            "--log {log:q} {params.flags.elastic:q} torchrun --nnodes {resources.machines} "
            "--nproc-per-node {resources.ranks_per_node} {params.at.scripts:q}/train.py "
            "{params.at.study:q} {wildcards.experiment:q} {wildcards.run:q} --key {wildcards.key} "
            "{params.flags.rerun}"

    for job, folder in pipeline.follow_ups(experiment).items():

        rule follow_up:
            """Run a job that the task has asked to follow training, such as writing music."""
            name:
                f"{job}_{experiment}"
            input:
                result=pipeline.result_of_run,
                note=pipeline.if_follow_up_is_outdated(job),
            output:
                f"{results}/runs/{{experiment}}/{{run}}/{folder}/follow_up.json",
            log:
                pipeline.log(job, "{experiment}", "{run}"),
            wildcard_constraints:
                experiment=re.escape(experiment),
            resources:
                **pipeline.requests.data,
            params:
                at=paths,
                job=job,
            shell:
                "{params.at.python:q} {params.at.scripts:q}/follow_up.py {params.job:q} "
                "{params.at.study:q} {wildcards.experiment:q} {wildcards.run:q} 2>&1 | tee {log:q}"

    if any(run.settings.also_test_on for run in runs.values()):

        rule also_test:
            """Score a finished run on another dataset of the study."""
            name:
                f"also_test_{experiment}"
            input:
                result=pipeline.result_of_run,
                shards=lambda wildcards: pipeline.manifest(wildcards.dataset),
                note=pipeline.if_test_is_outdated,
            output:
                f"{results}/runs/{{experiment}}/{{run}}/also_tested/{{dataset}}.json",
            log:
                pipeline.log("also_test", "{experiment}", "{run}", "{dataset}"),
            wildcard_constraints:
                experiment=re.escape(experiment),
            threads: pipeline.requests.threads_of_one_rank
            resources:
                **pipeline.requests.one_rank(experiment),
            params:
                at=paths,
            shell:
                "exec {params.at.python:q} {params.at.scripts:q}/launch.py --device "
                "{resources.device} --log {log:q} torchrun --nproc-per-node 1 "
                "{params.at.scripts:q}/also_test.py {params.at.study:q} {wildcards.experiment:q} "
                "{wildcards.run:q} --dataset {wildcards.dataset:q}"
