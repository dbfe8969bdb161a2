"""transformers' Trainer on the model and rows of an lm experiment. It prints tokens a second."""

import sys

from experiment import load_experiment
from trainer import print_tokens_a_second
from transformers import AutoModelForCausalLM


def main() -> None:
    task, split = load_experiment(*sys.argv[1:])
    model = AutoModelForCausalLM.from_pretrained(task.settings.model.name, dtype="float32")
    print_tokens_a_second(model, task, split)


if __name__ == "__main__":
    main()
