"""Takes a model's tensor-parallel plan from its configuration in transformers."""

from typing import Any

from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from everyrank.utils.errors import StudyError

_GATHERED = ("colwise_gather_output", "colwise_rep")


def plan_of(config: Any, slices: int) -> dict[str, ParallelStyle]:
    """Layers that transformers splits in other ways, such as a MoE's experts, stay whole."""
    config, plan = config.get_text_config(), dict[str, ParallelStyle]()
    for pattern, style in (getattr(config, "base_model_tp_plan", None) or {}).items():
        if style == "colwise":
            plan[f"**.{pattern}"] = ColwiseParallel()
        elif style in _GATHERED:
            plan[f"**.{pattern}"] = ColwiseParallel(output_layouts=Replicate())
        elif style.startswith("rowwise") and ".experts" not in pattern:
            plan[f"**.{pattern}"] = RowwiseParallel()
    if not plan:
        raise StudyError(
            f"transformers has no tensor-parallel plan for {config.model_type}. Remove "
            "tensor_parallel and tensor_slices; shard_weights also spreads a model over ranks"
        )
    styles = config.base_model_tp_plan
    splits_heads = any(s == "colwise" and "attn" in pattern for pattern, s in styles.items())
    for key in ("num_attention_heads", "num_key_value_heads") if splits_heads else ():
        if (heads := getattr(config, key, None) or slices) % slices:
            raise StudyError(
                f"the model's {key} is {heads}, which {slices} slices do not divide. Choose a "
                "tensor_slices and a tensor_parallel that do"
            )
    return plan
