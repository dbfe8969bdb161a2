# GRPO with LoRA teaches a 135M model to answer small sums, on two cores.
results: results/grpo

datasets:
  sums: {kind: prompts, source: sums}

experiments:
  grpo:
    task: grpo
    dataset: sums
    world_size: 2
    steps: 40
    global_batch: 2
    micro_batch: 1
    test_batch: 20
    evaluate_every: 20
    optimizer: {lr: 3e-4}
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
      group_size: 8
      max_new_tokens: 16
