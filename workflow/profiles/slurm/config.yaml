# Partition, account, time and memory come from `resources:` in the study.
executor: slurm
jobs: 20
cores: 1024 # Snakemake lowers each job's threads to this.
retries: 2 # A job that was cancelled or ran out of time carries on from its checkpoint.
latency-wait: 60
