# What `make` runs. All of its data comes inside installed packages.
results: results

datasets:
  digits: {kind: images, source: mnist-5k}
  chorales: {kind: midi, source: bach-chorales}
  shapes: {kind: meshes, source: demo-meshes, shard_samples: 40, audit: {workers: 2, batch: 40}}
  rows: {kind: table, source: demo-table, split: {train: 1}}

experiments:
  cnn:
    task: cnn
    dataset: digits
    portable: true  # the same hash on any x86-64 processor with AVX2; remove it on others
    device: cpu
    epochs: 4
    global_batch: 128
    optimizer: {lr: 2e-3}
    schedule: {name: cosine}
    sweep: {world_size: [1, 2]}  # two runs, one hash

  mlp: &mlp
    task: mlp
    dataset: rows
    world_size: 2
    tensor_parallel: 2
    tensor_slices: 2
    epochs: 100

  mlp_one_rank:  # the same hash, which the report checks
    <<: *mlp
    world_size: 1
    tensor_parallel: 1

  piano:
    task: piano
    dataset: chorales
    world_size: 2
    epochs: 3
    keep_best: false  # Choosing the best weights would set a tenth of the pieces aside.
    model: {preset: tiny}
