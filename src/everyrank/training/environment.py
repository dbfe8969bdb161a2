"""The machine: sets it up for repeatable arithmetic, and describes it for the record."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import distributions, packages_distributions, version
from importlib.util import find_spec
from pathlib import Path

import torch

from everyrank import __version__
from everyrank.exact.kernels import repeat_bits
from everyrank.parallel.ranks import Ranks
from everyrank.storage import Record
from everyrank.tasks.settings import Experiment
from everyrank.training import kernels

_LIBRARIES = ("torch", "torchvision", "transformers", "numpy", "safetensors", "miditok")


def _cpu_field(name: str) -> str:
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else ():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def processor() -> str:
    model = " ".join(filter(None, map(_cpu_field, ("cpu family", "model"))))
    return f"{_cpu_field('model name') or platform.machine()} ({model or 'unknown'})"


def runs_bf16_natively(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = f"{_cpu_field('flags')} {_cpu_field('Features')}".split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def set_up(settings: Experiment, ranks: Ranks) -> str:
    """Fix threads and kernels, and return the precision that the run will use."""
    kernels.pin(settings)
    if settings.strategy == "exact":
        repeat_bits(settings.threads, ranks.device)
    else:
        torch.set_num_threads(settings.threads)
    if ranks.device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # fp32 has to mean fp32, for the parity limits.
    if settings.precision != "auto":
        return settings.precision
    return "bf16" if all(ranks.gather(runs_bf16_natively(ranks.device))) else "fp32"


def _git_commit() -> str | None:
    """Return the working directory's commit, with `-dirty` after uncommitted changes."""
    if shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def _versions(settings: Experiment) -> dict[str, str]:
    wanted = [*_LIBRARIES, *settings.libraries()]
    wanted += ["deepspeed"] if settings.strategy.startswith("zero") else []
    versions = {}
    for name in wanted:
        if list(distributions(name=name)):
            versions[name] = version(name)
        elif find_spec(name):  # Imported under another name, as pillow is. This look-up is slow.
            versions |= {other: version(other) for other in packages_distributions().get(name, ())}
    return versions


def describe(settings: Experiment, ranks: Ranks, precision: str) -> Record:
    on_gpu = ranks.device.type == "cuda"
    return {
        "everyrank": __version__,
        "git_commit": _git_commit(),
        "python": platform.python_version(),
        **_versions(settings),
        "processor": processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name(ranks.device) if on_gpu else None,
        "backend": ranks.backend,
        "hash_seed": os.environ.get("PYTHONHASHSEED"),
        "threads": settings.threads,
        "precision": precision,
        # Once the processor no longer matters, the C library's version is left to differ.
        **({"libc": " ".join(platform.libc_ver())} if settings.portable else {}),
    }
