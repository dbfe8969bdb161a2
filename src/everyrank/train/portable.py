"""Holds a portable run to kernels whose results do not depend on the processor.

It asks each library what it uses, since a variable that was set too late has no effect.
"""

import ctypes
import os
from typing import Any

import numpy._core._multiarray_umath as numpy_kernels
import torch

from everyrank.study.portability import PINNED, numpy_targets, refuse_unportable, with_pins
from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import TrainingError, bullets

# MKL_CBWR_BRANCH and MKL_CBWR_COMPATIBLE in mkl_types.h.
_MKL_BRANCH, _MKL_COMPATIBLE = 1, 3


def _function_behind(extension: Any, *names: str) -> Any:
    """Return a C function of the libraries that an extension module is linked to, or None."""
    library = ctypes.CDLL(extension.__file__)
    return next((getattr(library, name) for name in names if hasattr(library, name)), None)


def _mkl_is_pinned() -> bool:
    branch = _function_behind(torch._C, "mkl_cbwr_get", "mkl_serv_cbwr_get")
    return branch is not None and branch(_MKL_BRANCH) == _MKL_COMPATIBLE


def _openblas_is_pinned() -> bool:
    names = ("scipy_openblas_get_corename64_", "openblas_get_corename64_", "openblas_get_corename")
    core_name = _function_behind(numpy_kernels, *names)
    if core_name is None:
        return False
    core_name.restype = ctypes.c_char_p
    return core_name() == b"Haswell"


def unpinned() -> list[str]:
    """Return whatever in this process may still choose its code by the processor."""
    wanted = with_pins(os.environ)
    variables = {
        f"the variable {name}": wanted.get(name) == os.environ.get(name)
        for name in sorted({*wanted, *os.environ})
    }
    in_force = variables | {
        "torch's own kernels": torch.backends.cpu.get_cpu_capability() == "AVX2",
        "MKL": _mkl_is_pinned(),
        "oneDNN (torch.backends.mkldnn)": not torch.backends.mkldnn.enabled,
        "NNPACK": not torch._C._get_nnpack_enabled(),
        "NumPy's own kernels": not any(numpy_targets().values()),
        "NumPy's OpenBLAS": _openblas_is_pinned(),
    }
    return [name for name, holds in in_force.items() if not holds]


def pin(settings: Experiment) -> None:
    """Finish what the environment began, or refuse a process that does not fit the run."""
    if not settings.portable:
        if PINNED in os.environ:
            raise TrainingError(
                "this process was started for portable runs, and its kernels would change the "
                "hash of a run without portable. Give that run a process of its own."
            )
        return
    refuse_unportable(settings)
    if PINNED not in os.environ:
        raise TrainingError(
            "portable: the kernels can only be pinned when a process starts, and this one was "
            "started without. Use `everyrank train`, or begin your script with "
            "everyrank.workflow.launch.rank.restart_pinned()."
        )
    # Both cut a convolution into blocks by the sizes of the caches, which orders its sums.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    torch.backends.nnpack.set_flags(False)
    confirm(settings)


def confirm(settings: Experiment) -> None:
    if settings.portable and (loose := unpinned()):
        raise TrainingError(
            f"portable: these are not pinned:{bullets(loose)}\nUse PyPI's builds of torch and "
            "NumPy, and keep the task's code from changing these settings; or remove portable."
        )
