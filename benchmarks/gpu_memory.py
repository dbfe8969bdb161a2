"""Calculates the GPU memory of the full study's two large experiments, without a GPU.

One pass of each runs on fake tensors under bf16 autocast, and the bytes of all live tensors are
counted. The state of a step is added to that. CUDA's own workspaces and fragmentation are not.
"""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen3Config

from everyrank import load_study
from everyrank.data.sources.midi import tokens
from everyrank.tasks.grpo import losses
from everyrank.tasks.piano import PianoTask

STUDY = Path(__file__).parent.parent / "config/study.yaml"
PROMPT_TOKENS = 250  # More than GSM8K's longest question with the system prompt.
QWEN3 = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
QWEN3 |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}


class LiveBytes(TorchDispatchMode):
    def __init__(self, known: list[torch.Tensor]) -> None:
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)
        self.now = self.peak = 0

    def _free(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


def _make_fake(model: torch.nn.Module) -> None:
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            fake = torch.nn.Parameter(torch.empty(old.shape), old.requires_grad)
            setattr(module, name, fakes.setdefault(old, fake))
        for name, old in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(old.shape))


def gigabytes(build: Callable[[], Any], loss: Callable[[Any], torch.Tensor]) -> tuple[float, float]:
    """Return the first rank's state, and the peak of one pass with its gradients."""
    with torch.device("meta"):
        model = build()
    with FakeTensorMode():
        _make_fake(model)
        with LiveBytes(list(model.parameters())) as live:
            with torch.autocast("cpu", torch.bfloat16):
                total = loss(model)
            total.backward()
    weights = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    # Two copies of the weights, for the parity check; the integer sum, the gradient, two moments.
    return (2 * 4 * weights + (8 + 4 + 8) * trained) / 1e9, live.peak / 1e9


def piano(settings: Any) -> tuple[float, float]:
    task = PianoTask(settings, tokens.describe(tokens.new_tokenizer()))
    shape = (settings.micro_batch, settings.model.max_seq_len)

    def loss(model: Any) -> torch.Tensor:
        names = ("inputs", "positions", "targets")
        return task.loss(model, {name: torch.zeros(shape, dtype=torch.int64) for name in names})

    return gigabytes(task.build_model, loss)


def grpo(settings: Any) -> tuple[float, float]:
    wanted = settings.model

    def build() -> Any:
        model = AutoModelForCausalLM.from_config(Qwen3Config(tie_word_embeddings=True, **QWEN3))
        return get_peft_model(model, LoraConfig(r=wanted.lora.rank, target_modules="all-linear"))

    def loss(model: Any) -> torch.Tensor:
        prompts = torch.ones(settings.micro_batch, PROMPT_TOKENS, dtype=torch.int64)
        completions = prompts.new_ones(len(prompts) * wanted.group_size, wanted.max_new_tokens)
        batch = {"prompts": prompts, "prompt_mask": prompts, "tokens": completions}
        return losses.log_probabilities(model, batch, 1, wanted.completions_per_pass).sum()

    with torch.device("meta"):
        samplers_copy = 2 * sum(weight.numel() for weight in build().parameters()) / 1e9
    state, one_pass = gigabytes(build, loss)
    return state + samplers_copy, one_pass


def main() -> None:
    study = load_study(STUDY, overrides={"device": "cuda"})
    print("| Experiment | State, GB | A pass, GB | In all, GB |\n" + "| --- " * 4 + "|")
    for name, measure in (("piano", piano), ("grpo", grpo)):
        state, one_pass = measure(study.run(name).settings)
        print(f"| `{name}` | {state:.1f} | {one_pass:.1f} | {state + one_pass:.1f} |")


if __name__ == "__main__":
    main()
