"""How tensor parallelism splits the model, which itself knows nothing of it."""

from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel


def plan() -> dict[str, ParallelStyle]:
    """Columns, then rows: the activations between them stay local, and one all-reduce follows."""
    return {
        "model.layers.*.self_attn.q_proj": ColwiseParallel(),
        "model.layers.*.self_attn.k_proj": ColwiseParallel(),
        "model.layers.*.self_attn.v_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
