"""Tries the collectives and torch's attention kernels on the ranks' device."""

import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from everyrank.cli.doctor.findings import Finding, judged
from everyrank.core.ranks import Ranks
from everyrank.train.environment import runs_bf16_natively

_KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def collectives(ranks: Ranks) -> Iterator[Finding]:
    # Integers this large would lose their last bits in any detour through floats.
    terms = [torch.arange(1 << 18) + (1 << 55) + rank for rank in range(ranks.size)]
    total = ranks.all_reduce(terms[ranks.rank].to(ranks.device, copy=True))
    right = ranks.all_gather_object(torch.equal(total.cpu(), torch.stack(terms).sum(dim=0)))
    sharing = ", sharing a GPU" if ranks.share_a_gpu else ""
    detail = f"integer all-reduce and gather on {ranks.size} ranks over {ranks.backend}{sharing}"
    yield judged("collectives", all(right), detail)


def _attend(inputs: list[torch.Tensor], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return the output and the gradients, as one tensor."""
    *given, upstream = (tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs)
    query, key, value = given
    output = scaled_dot_product_attention(query, key, value, is_causal=True)
    return torch.stack([output, *torch.autograd.grad(output, given, upstream)]).detach().cpu()


def attention_kernels(ranks: Ranks) -> Iterator[Finding]:
    """Compare each with float64 on the CPU, and with itself, in the mode that `exact` sets."""
    torch.manual_seed(0)
    inputs = list(torch.randn(4, 2, 4, 512, 64))
    expected = _attend(inputs, torch.device("cpu"), torch.float64)
    dtype = torch.bfloat16 if runs_bf16_natively(ranks.device) else torch.float32
    for name, kernel in _KERNELS.items():
        subject = f"attention: torch's {name} kernel"
        try:
            with sdpa_kernel(kernel), warnings.catch_warnings(action="ignore"):
                first, second = (_attend(inputs, ranks.device, dtype) for _ in range(2))
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
            yield Finding(subject, "not tried", f"torch does not offer it here, in {dtype}")
            continue
        error_size = float((first - expected).norm() / expected.norm())
        repeats = torch.equal(first, second)
        detail = (
            f"error {error_size:.0e} in {dtype}; {'the same' if repeats else 'other'} bits twice"
        )
        yield judged(subject, repeats and error_size < _TOLERANCE[dtype], detail)
