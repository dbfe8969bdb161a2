# All of Snakemake's triggers but `input`: everyrank's rules have other inputs once they are done.
rerun-triggers: [mtime, code, params, software-env]
# Every job can be started again: it resumes, or finds its work done.
rerun-incomplete: true
# The pipeline holds a lock of the operating system instead, which ends with it after a kill.
nolock: true
