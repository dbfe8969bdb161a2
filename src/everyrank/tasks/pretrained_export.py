"""Makes the folder of a user's task one that `from_pretrained` loads, if its model can be."""

import copy
import sys
from pathlib import Path
from typing import Any

from torch import Tensor


def save_for_transformers(
    model: Any, weights: dict[str, Tensor], folder: Path
) -> dict[str, Tensor]:
    """Write a transformers model's configuration, and return its weights with tied ones once."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return weights
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype  # After `float()`, the old one would round the weights on loading.
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    named = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    repeated = {name for name, source in ties if name in named and named[name] is named.get(source)}
    return {name: weight for name, weight in weights.items() if name not in repeated}
