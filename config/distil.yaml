# A CNN teaches a small student. If the teacher changes, the student is trained again.
results: results/distil

datasets:
  digits: {kind: images, source: mnist-5k}

experiments:
  teacher: {task: cnn, dataset: digits, world_size: 2}
  student:
    task: examples/distil.py:Student
    dataset: digits
    uses: {teacher: teacher}
    epochs: 10
    global_batch: 64
    optimizer: {lr: 3e-3}
