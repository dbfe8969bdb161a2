"""Takes a model's tensor-parallel plan from its configuration in transformers."""

from typing import Any

from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from everyrank.utils.errors import StudyError

_GATHERED = ("colwise_gather_output", "colwise_rep")
_OF_A_BLOCK = ("local_params", "moe_tp_experts")
_OF_A_WHOLE_HEAD = ("replicated_with_grad_allreduce", "mla_kv_a_proj")


def _style(name: str) -> ParallelStyle | None:
    if name == "colwise":
        return ColwiseParallel()
    if name in _GATHERED:
        return ColwiseParallel(output_layouts=Replicate())
    return RowwiseParallel() if name.startswith("rowwise") else None


def _of_known_blocks(styles: dict[str, str]) -> dict[str, str]:
    """Half a block's heads would meet all of another layer's, so a block is split or left whole."""
    unknown = [p for p, name in styles.items() if not (_style(name) or name in _OF_A_WHOLE_HEAD)]
    # Such a style is given to one of a block's layers, or to the block itself.
    whole = {p if styles[p] in _OF_A_BLOCK else p.rpartition(".")[0] for p in unknown}
    ends = [p.rpartition(".")[0] for p, name in styles.items() if name == "rowwise"]
    whole |= {block for block in ends if ends.count(block) > 1 and block.endswith("attn")}
    return {
        pattern: name
        for pattern, name in styles.items()
        if pattern.rpartition(".")[0] not in whole and ".experts" not in pattern
    }


def plan_of(config: Any, slices: int) -> dict[str, ParallelStyle]:
    """Blocks that transformers splits in other ways, such as a MoE's experts, stay whole."""
    config = config.get_text_config()
    styles = _of_known_blocks(getattr(config, "base_model_tp_plan", None) or {})
    plan = {f"**.{pattern}": style for pattern, name in styles.items() if (style := _style(name))}
    if not plan:
        raise StudyError(
            f"transformers has no tensor-parallel plan for {config.model_type}. Remove "
            "tensor_parallel and tensor_slices; shard_weights also spreads a model over ranks"
        )
    splits_heads = any(s == "colwise" and "attn" in pattern for pattern, s in styles.items())
    for key in ("num_attention_heads", "num_key_value_heads") if splits_heads else ():
        if (heads := getattr(config, key, None) or slices) % slices:
            raise StudyError(
                f"the model's {key} is {heads}, which {slices} slices do not divide. Choose a "
                "tensor_slices and a tensor_parallel that do"
            )
    return plan
