# With this, the pipeline trains on CUDA, and runs config/study.yaml by default.
default-resources:
  device: cuda
