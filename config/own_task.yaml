results: results/own_task

datasets:
  shapes: {kind: meshes, source: demo-meshes}

experiments:
  autoencoder:
    task: examples/mesh_task.py:MeshTask
    dataset: shapes
    world_size: 2
    global_batch: 32
    micro_batch: 8
    epochs: 10
    optimizer: {lr: 3e-3}
    model: {points: 64, width: 64}
    sweep: {seed: [1, 2, 3]}
