# Supervised tuning and then DPO teach a 135M model to prefer the right sum, on two cores.
results: results/sft_dpo

datasets:
  sums: {kind: prompts, source: sums}
  pairs: {kind: preferences, source: sum-preferences}

experiments:
  sft:
    task: lm
    dataset: sums
    world_size: 2
    steps: 6
    global_batch: 8
    micro_batch: 4
    test_batch: 20
    parity_steps: 1
    optimizer: {lr: 3e-4}
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
      lora: true
      system_prompt: Be brief.
      max_new_tokens: 12

  dpo:
    task: dpo
    dataset: pairs
    init_from: sft  # It goes on with that run's adapter, and is held close to that run.
    world_size: 2
    steps: 20
    micro_batch: 4
    test_batch: 20
    parity_steps: 1
    optimizer: {lr: 1e-4}
    model: {system_prompt: Be brief.}
