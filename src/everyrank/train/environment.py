"""The machine: sets it up for deterministic arithmetic, and describes it for the record."""

import os
import platform
from importlib.metadata import distributions, packages_distributions, version
from importlib.util import find_spec
from pathlib import Path

import torch

from everyrank.core.ranks import Ranks
from everyrank.core.seeding import enable_determinism
from everyrank.tasks.settings import Experiment
from everyrank.train import portable
from everyrank.utils import installation
from everyrank.utils.compiler import compiler_version
from everyrank.utils.errors import StudyError
from everyrank.utils.storage import Record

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
    portable.pin(settings)
    if settings.strategy_spec.is_exact:
        enable_determinism(settings.threads, ranks.device)
    else:
        torch.set_num_threads(settings.threads)
    if ranks.device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # fp32 has to mean fp32, for the parity limits.
    if settings.precision != "auto":
        return settings.precision
    return "bf16" if all(ranks.all_gather_object(runs_bf16_natively(ranks.device))) else "fp32"


def _git_commit() -> str | None:
    """Return the working directory's commit, with `-dirty` after uncommitted changes."""
    return installation.git("describe", "--always", "--abbrev=40", "--dirty", "--exclude=*") or None


def _versions(settings: Experiment) -> dict[str, str]:
    wanted = [*_LIBRARIES, *settings.libraries()]
    wanted += filter(None, [settings.strategy_spec.package])
    wanted += ["triton"] if settings.compile and settings.device == "cuda" else []
    wanted += ["scikit-learn"] if settings.metrics else []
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
        "everyrank": installation.version(),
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
        **({"compiler": compiler_version()} if settings.compile else {}),
        # Once the processor no longer matters, the C library's version is left to differ.
        **({"libc": " ".join(platform.libc_ver())} if settings.portable else {}),
    }


def refuse_conflicting_config(settings: Experiment) -> None:
    def given(name: str) -> str:
        return os.environ.get(f"ACCELERATE_{name}", "").lower()

    asked: dict[str, object] = {}
    if given("USE_DEEPSPEED") == "true":
        if given("DEEPSPEED_CONFIG_FILE") not in ("", "none"):
            raise StudyError(
                "the accelerate config names a DeepSpeed config file, which everyrank does not "
                "read. Remove it, and set strategy: zero2 or zero3 in the study."
            )
        asked["strategy"] = f"zero{given('DEEPSPEED_ZERO_STAGE') or 2}"
        if given("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") not in ("", "none"):
            asked["offload"] = True
    elif given("USE_FSDP") == "true":
        asked["strategy"] = "fsdp"
    if given("MIXED_PRECISION") not in ("", "no"):
        asked["precision"] = given("MIXED_PRECISION")
    for key, value in asked.items():
        if getattr(settings, key) != value:
            raise StudyError(
                f"the accelerate config asks for {key}: {value}, and the study has {key}: "
                f"{getattr(settings, key)}. The study decides; make the two agree."
            )
