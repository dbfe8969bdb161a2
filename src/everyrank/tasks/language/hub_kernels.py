"""Keeps transformers from downloading kernels: code that nothing pins or records."""

import os
from importlib.util import find_spec
from typing import Any, NoReturn


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ImportError(
        f"everyrank does not download the kernel {name} from the Hugging Face Hub. Install it as "
        "a package, or set USE_HUB_KERNELS=YES"
    )


def block_hub_kernels() -> None:
    """Call this before a model's module is imported, since GPT-Neo's fetches a kernel on import.

    transformers reads `USE_HUB_KERNELS` for some kernels only, and not for flash attention. All
    downloads go through `kernels.get_kernel`, which it reaches under two names.
    """
    choice = os.environ.setdefault("USE_HUB_KERNELS", "NO").upper()
    if choice in ("1", "ON", "YES", "TRUE") or not all(map(find_spec, ("kernels", "transformers"))):
        return
    import kernels
    from transformers.integrations import hub_kernels

    vars(kernels)["get_kernel"] = vars(hub_kernels)["get_kernel_hub"] = _refuse
