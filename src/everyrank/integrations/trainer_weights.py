"""Makes sure that `ExactTrainer` gets every weight back from a checkpoint."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from everyrank.core.replicas import checksums
from everyrank.utils.errors import TrainingError

_CHECKSUMS = "exact_trainer_weights.json"


def _lacking(folder: Path, names: list[str]) -> TrainingError:
    return TrainingError(
        f"{folder}: {len(names)} weights did not load from it, such as {', '.join(names[:3])}. "
        "Build the model as it was when the checkpoint was saved, or choose another checkpoint."
    )


def save_checksums(model: Any, folder: Path) -> None:
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    (folder / _CHECKSUMS).write_text(json.dumps(checksums(trained)))


def verify(model: Any, folder: Path) -> None:
    """This covers adapters too, whose missing weights the Trainer does not look for."""
    if not (folder / _CHECKSUMS).exists():  # An earlier release wrote the checkpoint.
        return
    saved = json.loads((folder / _CHECKSUMS).read_bytes())
    found = checksums((name, weight) for name, weight in model.named_parameters() if name in saved)
    if wrong := [name for name in saved if found.get(name) != saved[name]]:
        raise _lacking(folder, wrong)


def load_the_missing(model: Any, folder: Path, missing_keys: list[str]) -> None:
    """`save_pretrained` converts some weights, such as a MoE's experts, and the Trainer does not
    convert them back. `from_pretrained` does.
    """
    state = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for name, tensor in state.items() if name not in missing_keys}
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    missing = [n for n in missing_keys if id(state[n]) not in loaded and n not in never_saved]
    if missing and isinstance(model, PreTrainedModel):
        kind: Any = type(model)
        twin, report = kind.from_pretrained(
            folder, config=model.config, dtype=model.dtype, output_loading_info=True
        )
        converted = {n: t for n, t in twin.state_dict().items() if n not in report["missing_keys"]}
        model.load_state_dict({n: converted[n] for n in missing if n in converted}, strict=False)
        missing = [name for name in missing if name not in converted]
    if missing:
        raise _lacking(folder, missing)
