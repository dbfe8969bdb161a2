for dataset in dict.fromkeys(dataset for dataset, _ in pipeline.token_jobs):

    rule tokenize_part:
        """Tokenize some of a large dataset's shards."""
        name:
            f"tokenize_{dataset}.part"
        input:
            shards=pipeline.manifest(dataset),
            earlier=pipeline.run_with_the_tokenizer,
        output:
            temp(touch(pipeline.part(dataset, "{dataset}", "{tokenizer}", "{part}"))),
        log:
            pipeline.log("token_parts", "{dataset}", "{tokenizer}", "{part}"),
        wildcard_constraints:
            dataset=re.escape(dataset),
        threads: pipeline.requests.tokenize_threads
        resources:
            **pipeline.requests.data,
        params:
            at=paths,
            of=pipeline.token_job,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/tokenize_text.py {params.at.study:q} "
            "{params.of.runs[0].experiment:q} {params.of.runs[0].name:q} --dataset "
            "{wildcards.dataset:q} --part {wildcards.part} --cores {threads} 2>&1 | tee {log:q}"

    rule tokenize:
        """Tokenize a dataset's documents, once for all runs with one tokenizer."""
        name:
            f"tokenize_{dataset}"
        input:
            shards=pipeline.manifest(dataset),
            earlier=pipeline.run_with_the_tokenizer,
            parts=lambda wildcards: pipeline.parts(wildcards.dataset, wildcards.tokenizer),
            note=pipeline.if_tokens_are_damaged,
        output:
            f"{pipeline.data_folder(dataset).parent}/{{dataset}}/tokens/{{tokenizer}}.json",
        log:
            pipeline.log("tokenize", "{dataset}", "{tokenizer}"),
        wildcard_constraints:
            dataset=re.escape(dataset),
        threads: pipeline.requests.tokenize_threads
        resources:
            **pipeline.requests.data,
        params:
            at=paths,
            of=pipeline.token_job,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/tokenize_text.py {params.at.study:q} "
            "{params.of.runs[0].experiment:q} {params.of.runs[0].name:q} --dataset "
            "{wildcards.dataset:q} --cores {threads} 2>&1 | tee {log:q}"
