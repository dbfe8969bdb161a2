"""`compile`: training passes go through `torch.compile`, one block at a time.

Only a block's `forward` is compiled. Its hooks stay outside, so FSDP's leave the kernels as they
are. Evaluation and generation stay eager, as their shapes keep changing.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch._dynamo import config as dynamo
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._inductor import config as inductor

from everyrank.strategies.blocks import repeated_blocks
from everyrank.tasks.train_module import TrainModule
from everyrank.utils.errors import TrainingError, describe

_MOST_GRAPHS = 1024
_INDUCTOR = {
    # Each of these would otherwise choose a kernel by timing it.
    "deterministic": True,
    "max_autotune": False,
    "coordinate_descent_tuning": False,
    "shape_padding": False,
    "dynamic_scale_rblock": False,
    "triton.autotune_pointwise": False,
    # Dropout then draws eager's masks, and the check `parity` can compare the two.
    "fallback_random": True,
    # Every rank would start a pool of compiler processes.
    "compile_threads": 1,
}


def _configure() -> None:
    inductor.load_config(_INDUCTOR)
    dynamo.load_config(
        {
            "recompile_limit": _MOST_GRAPHS,
            "accumulated_recompile_limit": _MOST_GRAPHS,
            "suppress_errors": False,
            "skip_fsdp_guards": False,
            "optimize_ddp": False,
        }
    )


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    return forward(*args, **kwargs), torch.compiler.is_compiling()


class _Compiler:
    def __init__(self, train_module: nn.Module) -> None:
        self._train_module = train_module
        # With dynamic shapes, a rank's kernel would depend on the shapes that it met first.
        self._call = torch.compile(_call, dynamic=False, fullgraph=True)
        self._has_run = False

    def _run(self, forward: Callable[..., Any], block: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            output, was_compiled = self._call(forward, block, *args, **kwargs)
        except FailOnRecompileLimitHit as error:
            raise TrainingError(
                f"compile: the blocks have been compiled for {_MOST_GRAPHS} different inputs. "
                "Pad or pack the rows to a few lengths, or remove compile."
            ) from error
        except TorchDynamoException as error:
            raise TrainingError(
                f"compile: {type(block).__name__} cannot be compiled as one graph. Change its "
                f"forward, or remove compile. {describe(error)}"
            ) from error
        if not was_compiled:
            raise TrainingError(
                "compile: torch ran the model eagerly, which gives another hash. Unset "
                "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or remove compile."
            )
        self._has_run = True
        return output

    def subclass_of(self, kind: type[nn.Module]) -> type[nn.Module]:
        """A `forward` set on the block itself would make a deep copy run the original's weights."""

        @wraps(kind.forward)
        def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self._train_module.training:
                return kind.forward(block, *args, **kwargs)
            return self._run(kind.forward, block, args, kwargs)

        members = {"forward": forward, "is_compiled": True, "__module__": kind.__module__}
        return type(kind.__name__, (kind,), members)

    def check_has_run(self, train_module: nn.Module, *_: Any) -> None:
        if train_module.training and not self._has_run:
            raise TrainingError(
                "compile: the loss ran no compiled block. Call the model itself, and not its "
                "parts, or keep its layers in an nn.ModuleList."
            )


def compile_blocks(train_module: TrainModule) -> None:
    """Compile the members of the model's stacks, or the whole model if it has none."""
    _configure()
    compiler, model = _Compiler(train_module), train_module.model
    subclass_of: Any = cache(compiler.subclass_of)  # Blocks of one class share their kernels.
    for block in dict.fromkeys(repeated_blocks(model) or [model]):
        block.__class__ = subclass_of(type(block))
    train_module.register_forward_hook(compiler.check_has_run)
