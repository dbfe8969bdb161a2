# The small CNN on Fashion-MNIST: snakemake --cores 2 --configfile config/fashion_mnist.yaml
# With a copy of the four IDX files at hand, give their folder as the source.
results: results/fashion_mnist

datasets:
  clothes: {kind: images, source: fashion-mnist}

experiments:
  cnn:
    task: cnn
    dataset: clothes
    world_size: 2
    epochs: 12
    global_batch: 128
    micro_batch: 64
    optimizer: {name: adamw, lr: 4e-3, weight_decay: 0.05}
    schedule: {name: cosine, warmup_steps: 300, final_share: 0}
    evaluate_every: 1407  # Three epochs.
    checkpoint_every: 500
    model: {dropout: [0.2, 0.2]}
