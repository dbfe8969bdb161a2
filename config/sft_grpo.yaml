# Supervised tuning and then GRPO teach a 135M model to answer small sums, on two cores.
results: results/sft_grpo

datasets:
  sums: {kind: prompts, source: sums}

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

  rl:
    task: grpo
    dataset: sums
    init_from: sft  # It goes on with that run's model and adapter.
    world_size: 2
    steps: 12
    global_batch: 2
    micro_batch: 1
    test_batch: 20
    parity_steps: 1
    optimizer: {lr: 1e-4}  # Ten times the default, since there are so few steps.
    model:
      system_prompt: Be brief.
      max_new_tokens: 12
