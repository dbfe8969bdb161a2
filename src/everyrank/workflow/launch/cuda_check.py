"""Asks torch whether it can use this machine's driver and cards. Planning runs it as a process."""

import os
import re
import subprocess
import sys
import warnings

from everyrank.workflow.launch.gpus import environment_for, visible_gpus

_FIX = "Install the build of torch that fits (pytorch.org lists them), or hide the GPU."


def has_kernels_for(capability: tuple[int, int], built_for: list[str]) -> bool:
    """A binary runs on later GPUs of its generation, and PTX (`compute_`) on any later GPU."""
    for form, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        same_generation = int(major) == capability[0]
        if (int(major), int(minor)) <= capability and (same_generation or form == "compute"):
            return True
    return False


def problem() -> str | None:
    import torch

    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        said = "".join(f" It says: {complaint.message}" for complaint in complaints)
        return (
            f"torch {torch.__version__}, built for {built}, cannot use this machine's driver.{said}"
            " Update the driver, or install a build of torch for the CUDA that nvidia-smi shows."
        )
    built_for = torch.cuda.get_arch_list()
    for number in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(number)
        if not has_kernels_for((major, minor), built_for):
            return (
                f"torch {torch.__version__} has no kernels for the "
                f"{torch.cuda.get_device_name(number)} (sm_{major}{minor}); it was built for "
                f"{', '.join(built_for)}. {_FIX}"
            )
    return None


def problem_in_own_process() -> str | None:
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | environment_for(visible_gpus())
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        return f"torch failed when it looked at the GPUs:\n{done.stderr.strip()}"
    return done.stdout.strip() or None


if __name__ == "__main__":
    print(problem() or "")
