"""Finds the blocks of a model, which FSDP2 gathers and `torch.compile` compiles one at a time."""

from collections import Counter

from torch import nn

from everyrank.tasks.train_module import TrainModule


def _is_a_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList):
        return not any(isinstance(member, nn.ModuleList) for member in module)
    if not isinstance(module, nn.Sequential):
        return False
    return len(set(map(type, module))) == 1 and all(list(member.children()) for member in module)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, nn.ModuleDict | nn.ModuleList):
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost stacks, such as a transformer's layers."""
    if _is_a_stack(module):
        return [block for member in module.children() for block in _callable_parts(member)]
    return [block for child in module.children() for block in repeated_blocks(child)]


def blocks_of(train_module: TrainModule) -> list[nn.Module]:
    """Return the units beside the root, which takes the other weights, the tied ones among them."""
    if train_module.task.has_unused_parameters or train_module.task.needs_whole_weights:
        return []  # A block that some ranks skip would leave the others waiting for its weights.
    uses = Counter(id(p) for _, p in train_module.named_parameters(remove_duplicate=False))
    blocks = repeated_blocks(train_module.model)
    return [block for block in blocks if {uses[id(p)] for p in block.parameters()} == {1}]
