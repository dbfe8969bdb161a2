"""`zero2` and `zero3`: DeepSpeed shards gradients and optimizer state, and at stage 3 weights."""

import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from everyrank.strategies.base import Named, Strategy, Tensors
from everyrank.strategies.tensor_files import StoredTensors
from everyrank.tasks.base import Loss
from everyrank.utils.errors import StudyError
from everyrank.utils.storage import Record

# DeepSpeed compiles its kernels with the ninja that was installed beside this Python.
os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # noqa: PTH120


import deepspeed
from deepspeed import utils as shards

# DeepSpeed's own calls would print this on every rank.
warnings.filterwarnings("ignore", r".*torch\.distributed\.\w+` is deprecated", FutureWarning)
_BUCKET = 25_000_000


class Zero(Strategy):
    stage: int

    def distribute(self) -> None:
        """DeepSpeed needs the optimizer too, so all happens in `_build_optimizer`."""

    def _build_optimizer(self) -> torch.optim.Optimizer:
        settings, optimizer = self.settings, super()._build_optimizer()
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": _BUCKET}
        if settings.offload:
            parts = ["optimizer", "param"] if self.stage == 3 else ["optimizer"]
            zero |= {f"offload_{part}": {"device": "cpu"} for part in parts}
        config = {
            # The loop decides the batches, and says where each step ends.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": settings.clip_norm or 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        os.environ.setdefault("LOCAL_RANK", "0")
        self._engine = deepspeed.initialize(
            model=self.train_module, optimizer=optimizer, config=config
        )[0]
        self._create_state(optimizer)
        return optimizer

    def _create_state(self, optimizer: torch.optim.Optimizer) -> None:
        """DeepSpeed reads and writes only state that exists, and at stage 2 looks for it once."""
        zero, stage_3 = self._engine.optimizer, self.shards_weights
        for flat in (
            zero.fp32_partitioned_groups_flat if stage_3 else zero.single_partition_of_fp32_groups
        ):
            optimizer.state[flat] = {key: torch.zeros_like(flat) for key in self._state_keys()}
            if "step" in self.settings.optimizer.state_keys():
                optimizer.state[flat]["step"] = flat.new_zeros(())
        if not stage_3:
            zero._lazy_init_hp_params_optimizer_state()

    def backward(self, batch: Any, weight: float, last: bool) -> Loss:
        self._engine.set_gradient_accumulation_boundary(last)
        loss: Loss = self._engine(batch)
        # DeepSpeed averages over ranks, and the weight already divides by the whole step's count.
        self._engine.backward(loss.total * (weight * self.ranks.dp_size))
        if not last:
            self._engine.step()  # Counts the pass and updates nothing; offloading depends on it.
        return loss

    def _check_custom_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        raise StudyError(f"{self.settings.strategy} cannot run a custom optimizer. Use fsdp.")

    def state(self) -> Record:
        """DeepSpeed's optimizer holds flat parts, and no other values."""
        return {}

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, shards.safe_get_full_grad(p)) for name, p in self.trainable.items())

    def gradient_norm(self) -> float:
        return math.hypot(*(float(gradient.double().norm()) for _, gradient in self._gradients()))

    def update(self, gradient_scale: float) -> None:
        """DeepSpeed clips by itself, to the same norm."""
        self._engine.step()

    def _readable(self, named: Named) -> Named:
        # Outside this context a stage 3 weight is empty, and would be saved so.
        for name, tensor in named:
            with deepspeed.zero.GatheredParameters([tensor]):
                copy = tensor.detach().clone()
            yield name, copy

    def _writable(self, tensor: Tensor) -> AbstractContextManager[object]:
        return deepspeed.zero.GatheredParameters([tensor], modifier_rank=0)

    def full_gradients(self) -> Tensors:
        return self.snapshot(self._gradients())

    def _state_keys(self) -> list[str]:
        return [key for key in self.settings.optimizer.state_keys() if key != "step"]

    def optimizer_state(self) -> Named:
        """Name it as the other strategies do, so that any of them can resume."""
        steps = [entry["step"] for entry in self.optimizer.state.values() if "step" in entry]
        for name, parameter in self.trainable.items():
            for key in self._state_keys():
                yield f"{name}/{key}", shards.safe_get_full_optimizer_state(parameter, key)
            if steps:
                yield f"{name}/step", steps[0]

    def load_optimizer_state(self, stored: StoredTensors) -> None:
        step = next((stored[path] for path in stored if path.endswith("/step")), None)
        for entry in self.optimizer.state.values() if step is not None else ():
            entry["step"].copy_(step)
        for name, parameter in self.trainable.items():
            for key in self._state_keys():
                value = stored[f"{name}/{key}"].to(self.ranks.device)
                if not self.shards_weights:
                    shards.safe_set_full_optimizer_state(parameter, value, key)
                    continue
                # At stage 3 that call fails on sizes that the ranks do not divide.
                size, rank = self.ranks.dp_size, self.ranks.dp_rank
                parts = pad(value.flatten(), (0, -value.numel() % size)).view(size, -1)
                shards.safe_set_local_optimizer_state(parameter, parts[rank], key)

    def _sharded_parameters(self) -> dict[str, Any]:
        return dict(self.model.named_parameters()) if self.shards_weights else {}

    def local_weights_once(self) -> list[Tensor]:
        if self.shards_weights:
            return [p.ds_tensor for p in self._sharded_parameters().values() if p.requires_grad]
        return super().local_weights_once()

    def local_gradients_once(self) -> list[Tensor]:
        """Gathering them again would cost a collective each, and the weights show their effect."""
        return []

    def local_shards(self) -> dict[str, tuple[Tensor, dict[str, int]]]:
        parts = super().local_shards()
        for name, parameter in self._sharded_parameters().items():
            parts[name] = (parameter.ds_tensor, {"data": self.ranks.dp_rank})
        return parts

    def describe_parameters(self) -> list[dict[str, Any]]:
        if not self.shards_weights:
            return super().describe_parameters()
        return [
            {
                "name": name,
                "global_shape": list(parameter.ds_shape),
                "local_shape": list(parameter.ds_tensor.shape),
                "placement": "Flat shard over data",
            }
            for name, parameter in self._sharded_parameters().items()
        ]


class Zero2(Zero):
    stage = 2


class Zero3(Zero):
    stage = 3
    shards_weights = True
