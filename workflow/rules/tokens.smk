import re

for dataset in pipeline.tokenized:

    rule:
        name:
            f"{pipeline.tokenize_rule(dataset)}.part"
        input:
            pipeline.tokens_made_from,
        output:
            temp(touch(pipeline.stamp("token_parts", "{dataset}", "{tokenizer}", "{part}"))),
        log:
            pipeline.log("token_parts", "{dataset}", "{tokenizer}", "{part}"),
        wildcard_constraints:
            dataset=re.escape(dataset),
        threads: pipeline.tokenize_threads
        resources:
            **pipeline.data_resources,
        params:
            at=paths,
            of=pipeline.token_job,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/tokenize_text.py {params.at.study:q} "
            "{params.of.runs[0].experiment:q} {params.of.runs[0].name:q} --dataset "
            "{wildcards.dataset:q} --part {wildcards.part} --cores {threads} 2>&1 | tee {log:q}"

    rule:
        name:
            pipeline.tokenize_rule(dataset)
        input:
            pipeline.tokens_made_from,
            pipeline.token_parts,
        output:
            touch(pipeline.stamp("tokenize", "{dataset}", "{tokenizer}")),
        log:
            pipeline.log("tokenize", "{dataset}", "{tokenizer}"),
        wildcard_constraints:
            dataset=re.escape(dataset),
        threads: pipeline.tokenize_threads
        resources:
            **pipeline.data_resources,
        params:
            at=paths,
            of=pipeline.token_job,
        shell:
            "{params.at.python:q} {params.at.scripts:q}/tokenize_text.py {params.at.study:q} "
            "{params.of.runs[0].experiment:q} {params.of.runs[0].name:q} --dataset "
            "{wildcards.dataset:q} --cores {threads} 2>&1 | tee {log:q}"
