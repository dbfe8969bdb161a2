# For users' own rules. Snakemake deletes an output before making it, so these are only links.
rule link_weights:
    """Link a run's current weights."""
    input:
        result=pipeline.result_of_run,
        note=pipeline.if_other_weights_are_linked,
    output:
        pipeline.weights("{experiment}", "{run}"),
    log:
        pipeline.log("link", "runs", "{experiment}", "{run}"),
    localrule: True
    shell:
        'ln -sr "$(dirname {input.result:q})/model.safetensors" {output:q} 2> {log:q}'


rule link_shards:
    """Link a dataset's current shards, once they have passed their audit."""
    input:
        audit=lambda wildcards: pipeline.audit(wildcards.dataset),
        note=pipeline.if_other_shards_are_linked,
    output:
        directory(pipeline.shards("{dataset}")),
    log:
        pipeline.log("link", "data", "{dataset}"),
    wildcard_constraints:
        dataset="[^/]+",
    localrule: True
    params:
        shards=lambda wildcards: pipeline.data_folder(wildcards.dataset),
    shell:
        "ln -sr {params.shards:q} {output:q} 2> {log:q}"
