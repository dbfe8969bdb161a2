# The pipeline reads these marks: it trains on CUDA, and runs config/study.yaml by default.
# There are two, as a second profile or a flag replaces a whole key; --config would replace `config:`.
default-resources:
  device: cuda
set-scatter:
  everyrank_gpu_profile: 1
rerun-incomplete: true
