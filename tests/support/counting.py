"""Counts the kernels that the pretend device would launch, and the host's waits for it."""

from collections import Counter

import pretend_device
import torch
from pretend_device import INDEXING, OnDevice, aten
from torch.utils._pytree import tree_leaves

READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero)
NO_KERNEL = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided)
COUNTS = Counter()
compute = pretend_device.compute


def counting(operation, args, kwargs):
    """CUDA's host waits for a value, a blocking copy either way, and a mask used as an index."""
    result, kind = compute(operation, args, kwargs), operation.overloadpacket
    on_device = [isinstance(t, OnDevice) for t in tree_leaves((args, result)) if torch.is_tensor(t)]
    if not any(on_device) or operation.is_view or kind in NO_KERNEL:
        return result
    is_blocking = not kwargs.get("non_blocking")
    is_transfer = kind in (aten._to_copy, aten.copy_) and not all(on_device)
    is_masked = kind in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    COUNTS[
        "waits" if (is_transfer and is_blocking) or kind in READS or is_masked else "operations"
    ] += 1
    if is_transfer and not on_device[-1]:
        COUNTS["bytes"] += result.nbytes
    return result


def as_one_kernel(rms_norm):
    """CUDA has `_fused_rms_norm`. For other devices, torch spells it out."""

    def fused(*given):
        before = COUNTS["operations"]
        result = rms_norm(*given)
        COUNTS["operations"] = before + 1
        return result

    return fused


def count_from_now_on():
    pretend_device.compute = counting
    torch.nn.functional.rms_norm = as_one_kernel(torch.nn.functional.rms_norm)
