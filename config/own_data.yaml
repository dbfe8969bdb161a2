# First draw the pictures: python examples/segmentation.py data/pairs
results: results/own_data

datasets:
  pairs: {kind: examples/segmentation.py:Pairs, source: data/pairs, options: {side: 32}}

experiments:
  segment:
    task: examples/segmentation.py:Segment
    dataset: pairs
    world_size: 2
    global_batch: 16
    micro_batch: 8
    epochs: 10
    optimizer: {lr: 1e-2}
