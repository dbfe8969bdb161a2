# The full study: snakemake --cores 8 --profile gpu
results: results/study

datasets:
  digits: {kind: images, source: mnist}
  performances: {kind: midi, source: maestro}
  songs:
    kind: midi
    source: pop909
    melody: MELODY
    sustain_pedal: false
    split: {validation: 0.03, test: 0.06}
  city: {kind: meshes, source: kenney-meshes}
  problems: {kind: prompts, source: gsm8k}
  rows: {kind: table, source: demo-table, split: {train: 1}}

experiments:
  cnn:
    task: cnn
    dataset: digits
    world_size: 4
    workers: 1

  mlp_tp: &mlp
    task: mlp
    dataset: rows
    tensor_parallel: 2
    tensor_slices: 2
    precision: auto
    epochs: 100

  mlp_one_rank:  # The same hash, which the report checks.
    <<: *mlp
    tensor_parallel: 1

  piano_tp:
    task: piano
    dataset: performances
    tensor_parallel: 2
    precision: auto
    steps: 500
    model: {preset: small}

  piano:
    task: piano
    dataset: performances
    world_size: auto
    precision: auto
    global_batch: 64
    micro_batch: 4  # Fits a card of 16 GB, and a step has work for up to 16 of them.
    epochs: 10
    optimizer: {lr: 3e-4, weight_decay: 0.1}
    schedule: {warmup_steps: 200}
    checkpoint_every: 500
    model: {preset: large, dropout: 0.1, transpose: 3, generate: {tokens: 1000}}

  grpo:
    task: grpo
    dataset: problems
    world_size: auto
    precision: auto
    max_samples: 200
    max_test_samples: 200
    epochs: 2
    global_batch: 8
    micro_batch: 1  # A step has work for 8 GPUs.
    test_batch: 25
    # The rate of verl's recipe for GRPO with LoRA on GSM8K, run_qwen2_5-3b_gsm8k_grpo_lora.sh.
    optimizer: {lr: 3e-6}
    model:
      name: Qwen/Qwen3-0.6B
      thinking: false
      max_new_tokens: 384
      completions_per_pass: 2  # Fits a card of 16 GB.
      system_prompt: "Solve the problem step by step, and end with: #### <number>"
      rewards: {accuracy: 1, format: 0.1}

  duet:
    task: piano
    dataset: songs
    world_size: auto
    precision: auto
    global_batch: 64
    micro_batch: 4
    epochs: 20
    evaluate_every: 500
    optimizer: {lr: 1e-3, weight_decay: 0.1}
    schedule: {warmup_steps: 200}
    checkpoint_every: 500
    model: {mode: accompany, preset: small, dropout: 0.1, transpose: 6, accompany: {songs: 4}}
