"""How tensor parallelism splits the model, which itself knows nothing of it."""

from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel


def plan() -> dict[str, ParallelStyle]:
    """Columns, then rows: the activations between them stay local, and one all-reduce follows."""
    return {"widen": ColwiseParallel(), "narrow": RowwiseParallel()}
