# The full study cut to a few steps, with its own data and models, on either device:
#   snakemake --cores 2 --configfile config/study.yaml config/rehearsal.yaml
# Add --profile gpu for GPUs. Rows and answers are short too, so it needs less memory than the study.
results: results/rehearsal

experiments:
  cnn: &brief
    epochs: null
    steps: 3
    parity_steps: 1
    max_test_samples: 64

  mlp_tp: *brief
  mlp_one_rank: *brief

  piano_tp: &brief_piano
    <<: *brief
    steps: 2
    global_batch: 2
    micro_batch: 1
    test_batch: 8
    max_test_samples: 1
    model: {max_seq_len: 64, generate: {samples: 1, tokens: 16}}

  piano: *brief_piano

  grpo:
    <<: *brief
    steps: 2
    global_batch: 2
    max_test_samples: 2
    model: {group_size: 2, completions_per_pass: 1, max_new_tokens: 8}

  duet:
    <<: *brief_piano
    model: {max_seq_len: 64, accompany: {beats: 4}}
