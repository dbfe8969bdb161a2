"""transformers' Trainer on the model and rows of a piano experiment. It prints tokens a second."""

import sys

from experiment import load_experiment
from trainer import print_tokens_a_second
from transformers import LlamaForCausalLM


def main() -> None:
    task, split = load_experiment(*sys.argv[1:])
    model = LlamaForCausalLM(task.config())
    print_tokens_a_second(model, task, split)


if __name__ == "__main__":
    main()
