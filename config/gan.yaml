# A GAN on 5,000 digits, in about two minutes on two cores. The report shows what it draws.
results: results/gan

datasets:
  digits: {kind: images, source: mnist-5k}

experiments:
  gan:
    task: examples/gan.py:Gan
    dataset: digits
    world_size: 2
    epochs: 40
    global_batch: 64
    micro_batch: 32
    checkpoint_every: 500
    optimizer: {lr: 1e-3, betas: [0.5, 0.999]}
