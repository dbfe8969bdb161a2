# For users' own rules. Snakemake deletes an output before making it, so these are only links.
rule link_weights:
    input:
        pipeline.stamp("train", "{experiment}", "{run}"),
    output:
        pipeline.weights("{experiment}", "{run}"),
    log:
        pipeline.log("link", "runs", "{experiment}", "{run}"),
    localrule: True
    params:
        target=lambda wildcards: f"../../../../runs/{wildcards.experiment}/{wildcards.run}",
    shell:
        "ln -s {params.target:q}/model.safetensors {output:q} 2> {log:q}"


rule link_shards:
    input:
        pipeline.stamp("audit", "{dataset}"),
    output:
        directory(pipeline.shards("{dataset}")),
    log:
        pipeline.log("link", "data", "{dataset}"),
    wildcard_constraints:
        dataset="[^/]+",
    localrule: True
    shell:
        "ln -s ../../data/{wildcards.dataset:q} {output:q} 2> {log:q}"
