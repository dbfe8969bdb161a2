# The study whose outputs each release leaves in the folder of its commit; see store.py.
results: results

datasets:
  rows: {kind: table, source: demo-table, shard_samples: 8}
  images: {kind: images, source: sources/images}
  songs: {kind: midi, source: sources/songs}
  existing: {kind: meshes, source: sources/existing}

experiments:
  finished: &mlp
    task: mlp
    dataset: rows
    world_size: 2
    global_batch: 5
    micro_batch: 2
    steps: 12
    checkpoint_every: 4
    keep_checkpoints: 1
    keep_best: true
    model: {hidden: 4}
  unfinished: *mlp
  plain: {<<: *mlp, keep_best: false, model: {hidden: 4, activation: relu}}
