"""What `portable: true` needs of the settings, the processor and the environment. No torch."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path

from everyrank.tasks.settings import Experiment
from everyrank.utils.errors import StudyError

PINNED = "EVERYRANK_PORTABLE"
"""Marks a process that was started with the pins."""

# Each library reads its variable once, so a process has to start with them.
PINS = {
    PINNED: "1",
    "ATEN_CPU_CAPABILITY": "avx2",
    # The only branch that MKL honours on AMD too. It has fixed block sizes, and avoids the
    # approximate reciprocals, in which the vendors differ.
    "MKL_CBWR": "COMPATIBLE",
    # oneDNN is also switched off. This is for the few calls that ignore the switch.
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    # A rank sets torch's threads itself. No count may follow from the cores or their load.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_DYNAMIC": "FALSE",
    "MKL_DYNAMIC": "FALSE",
}
_OVERRIDES = (
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_DOMAIN_NUM_THREADS",
    "NPY_ENABLE_CPU_FEATURES",
    "OMP_THREAD_LIMIT",
)


def processor_flags() -> set[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return set(next((line for line in lines if line.startswith("flags")), "").split())


def numpy_targets() -> dict[str, bool]:
    """Return NumPy's optional instruction sets, whose names vary, and whether it uses each."""
    import numpy._core._multiarray_umath as kernels

    in_use = kernels.__cpu_features__
    return {name: in_use[name] for name in kernels.__cpu_dispatch__}


def with_pins(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment that a portable run's process has to start with."""
    kept = {name: value for name, value in environment.items() if name not in _OVERRIDES}
    return kept | PINS | {"NPY_DISABLE_CPU_FEATURES": " ".join(numpy_targets())}


def refuse_unportable(settings: Experiment) -> None:
    """Raise `StudyError` if the run asks for `portable`, and this machine cannot keep to it."""
    if not settings.portable:
        return
    if settings.device != "cpu":
        raise StudyError(
            f"portable pins a CPU's kernels, and this run is on {settings.device}. Give the "
            "experiment device: cpu, or remove portable"
        )
    if settings.precision != "fp32":
        raise StudyError(
            f"portable cannot go with precision {settings.precision}, as processors compute "
            "bf16 in different ways. Set precision: fp32, or remove portable"
        )
    if not settings.strategy_spec.can_be_portable:
        raise StudyError(
            f"portable cannot go with strategy {settings.strategy}, as DeepSpeed compiles its "
            "kernels for the processor at hand. Set strategy: exact, or remove portable"
        )
    _refuse_this_machine()


def _refuse_this_machine() -> None:
    needs = "portable needs Linux on an x86-64 processor with AVX2 and FMA"
    fix = "Remove portable: the hash then holds for this kind of processor only"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise StudyError(f"{needs}, and this is {platform.system()} on {platform.machine()}. {fix}")
    flags = processor_flags()
    if lacking := [name for name in ("AVX2", "FMA") if name.lower() not in flags]:
        raise StudyError(f"{needs}, and this one lacks {' and '.join(lacking)}. {fix}")
    # With AVX2 and FMA, glibc takes the same sin, exp and pow everywhere, unless told otherwise.
    if "glibc.cpu.hwcaps" in os.environ.get("GLIBC_TUNABLES", ""):
        raise StudyError(
            "portable cannot go with glibc.cpu.hwcaps in GLIBC_TUNABLES, which changes the C "
            "library's arithmetic. Unset it, or remove portable"
        )
