# Is SGD better than Adam here? snakemake --cores 2 --configfile config/variants.yaml
results: results/variants

datasets:
  digits: {kind: images, source: mnist-5k, split: {validation: 0.1, test: 0.2}}

experiments:
  optimizers:
    task: cnn
    dataset: digits
    epochs: 3
    variants:
      adam: {}  # the first is the baseline
      sgd:
        optimizer: {name: sgd, momentum: 0.9}
        sweep: {optimizer.lr: [0.03, 0.1]}
    sweep: {seed: [1, 2, 3], optimizer.lr: [1e-3, 3e-3]}
