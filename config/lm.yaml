# distilgpt2 learns the Python language reference, which comes with Python, on two cores.
# For your own text, give its folder as the source.
results: results/lm

datasets:
  reference: {kind: text, source: python-docs, split: {test: 0.1}}

experiments:
  lm:
    task: lm
    dataset: reference
    world_size: 2
    steps: 16
    global_batch: 4
    micro_batch: 2
    max_test_samples: 4
    parity_steps: 1
    optimizer: {lr: 2e-4}
    schedule: {warmup_steps: 2}
    model: {name: distilbert/distilgpt2, max_seq_len: 128}
