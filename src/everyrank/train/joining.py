"""Decides whether a machine may join an `elastic` job: it has to compute the job's bits."""

import time

import torch

from everyrank.core.fingerprints import content_crc
from everyrank.core.seeding import seed_everything
from everyrank.study.run_folder import RunFolder
from everyrank.train.checks.repeatable import trial
from everyrank.train.model_factory import ModelFactory
from everyrank.utils.errors import TrainingError, bullets
from everyrank.utils.settings import flattened
from everyrank.utils.storage import Record, differences, read_record, write_record

_OF_ONE_MACHINE = ("world_size", "nodes", "resources.", "share_gpus", "cache_mb")
# Other hardware is welcome if its bits are the same.
_MAY_DIFFER = ("processor", "gpu", "git_commit", "backend")


def _kernel_checksum(device: torch.device) -> int:
    """A matrix product and an update, which any task needs. The sizes leave each kernel a tail."""
    seed_everything("kernels")
    weight = torch.nn.Parameter(torch.randn(67, 131).to(device))
    (weight @ weight.T).softmax(dim=1).square().sum().backward()
    torch.optim.AdamW([weight], fused=True).step()
    return content_crc([weight, weight.grad], from_device=True)


def _bits(make_model: ModelFactory) -> Record:
    task, sampler = make_model.task, make_model.sampler
    # Without parity steps, the device may have no room for a whole model.
    spare = make_model() if task.settings.parity_steps else None
    found = trial(task, spare, sampler.split, sampler.step(1), 0, set())
    return found | {"torch's kernels": _kernel_checksum(make_model.device)}


def facts_of(record: Record) -> Record:
    """Return what has to be equal of a run's record, by the words that a refusal uses."""
    settings = flattened(record["settings"])
    start = [record["starting_point"], record["revisions"], record.get("used")]
    return {
        "settings": {k: v for k, v in settings.items() if not k.startswith(_OF_ONE_MACHINE)},
        "code": record["code"],
        "data": {"the samples": record["data_fingerprint"], "the initial weights": start}
        | record["inputs"],
        "libraries": {
            k: v for k, v in record.get("environment", {}).items() if k not in _MAY_DIFFER
        },
    }


def publish(folder: RunFolder, origin: Record, make_model: ModelFactory) -> None:
    if folder.rendezvous.exists() and not folder.admission.exists():
        write_record(folder.admission, "admission", facts_of(origin) | {"bits": _bits(make_model)})


def refuse_other_facts(folder: RunFolder, own: Record) -> None:
    """Compare the parts that `own` has. The job may not have come to describe itself yet."""
    while folder.rendezvous.exists() and not folder.admission.exists():
        time.sleep(0.2)
    theirs = read_record(folder.admission, "admission")
    for what, values in own.items():
        if values and (lines := differences(theirs[what], values)):
            shown = [line.replace(" then,", " in the job,")[:-3] + "here" for line in lines]
            if what in ("code", "data", "bits"):  # Checksums tell a reader nothing.
                shown = [line.partition(": ")[0] for line in lines]
            advice = "Use the job's study, files and packages."
            if what == "bits" or "instructions" in str(lines):
                advice = "Use hardware of the job's kind, or train with portable: true on CPUs."
            raise TrainingError(
                f"cannot join {folder.path}: this machine has other {what}:{bullets(shown)}\n"
                f"{advice} The job goes on."
            )


def refuse_other_bits(folder: RunFolder, make_model: ModelFactory) -> None:
    refuse_other_facts(folder, {"bits": _bits(make_model)})
