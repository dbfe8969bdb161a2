study:
  results: results/study
  datasets:
    points: {kind: table, source: results/points.csv, audit: {world_size: 1}}
  experiments:
    classifier: {task: mlp, dataset: points, global_batch: 32, optimizer: {lr: 0.01}}
