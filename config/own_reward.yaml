# GRPO on rewards of your own, which need a further field and no reference answer, on one core.
# First write the prompts: python examples/city_rewards.py data/cities.jsonl
results: results/own_reward

datasets:
  cities:
    kind: prompts
    source: data/cities.jsonl
    keep: [city]
    split: {validation: 0.1, test: 0.1}

experiments:
  brief:
    task: grpo
    dataset: cities
    steps: 10
    global_batch: 2
    micro_batch: 2
    test_batch: 12
    evaluate_every: 5
    best_by: validation_reward
    parity_steps: 1
    optimizer: {lr: 5e-4}
    model:
      name: HuggingFaceTB/SmolLM2-135M-Instruct
      system_prompt: Be brief.
      max_new_tokens: 8
      rewards:
        examples/city_rewards.py:word_f1: 1
        examples/city_rewards.py:exact: 0.5
