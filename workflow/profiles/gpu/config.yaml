# The pipeline reads this mark: it trains on CUDA, and runs config/study.yaml by default.
# A resource rather than a `config:` entry, which --config on the command line would replace.
default-resources:
  device: cuda
rerun-incomplete: true
