"""How tensor parallelism cuts each task's model. The models know nothing of it."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# Columns, then rows: the activations between them stay local, and one all-reduce follows.
_PLANS = {
    "mlp": {"widen": ColwiseParallel, "narrow": RowwiseParallel},
    "piano": {
        "model.layers.*.self_attn.q_proj": ColwiseParallel,
        "model.layers.*.self_attn.k_proj": ColwiseParallel,
        "model.layers.*.self_attn.v_proj": ColwiseParallel,
        "model.layers.*.self_attn.o_proj": RowwiseParallel,
        "model.layers.*.mlp.gate_proj": ColwiseParallel,
        "model.layers.*.mlp.up_proj": ColwiseParallel,
        "model.layers.*.mlp.down_proj": RowwiseParallel,
    },
}


def split_layers(task: str, model: nn.Module, mesh: DeviceMesh) -> None:
    parallelize_module(model, mesh, {path: style() for path, style in _PLANS[task].items()})
