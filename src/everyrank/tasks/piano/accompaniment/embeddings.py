"""Initial embeddings that know a pitch's class and octave.

Melody and accompaniment have separate tokens. From independent embeddings, a small model has to
learn each pair of them apart, and long before that it gets by on its own last chords.
"""

from typing import Any

import torch
from torch import Tensor

from everyrank.data.sources.midi.song import PIANO_KEYS
from everyrank.tasks.piano.accompaniment import tokens

# Far above the usual 0.02, so that the first updates do not drown the structure.
_INPUT_STD = 0.5
_OCTAVE_WEIGHT = 0.7


def _by_class_and_octave(width: int) -> Tensor:
    pitches = torch.tensor(PIANO_KEYS)
    classes, octaves = torch.randn(12, width), torch.randn(10, width)
    return classes[pitches % 12] + _OCTAVE_WEIGHT * octaves[pitches // 12]


@torch.no_grad()
def share_pitch_classes(model: Any) -> None:
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    width, keys = inputs.shape[1], len(PIANO_KEYS)
    shared = _by_class_and_octave(width)
    inputs.normal_()
    for first in (tokens.MELODY, tokens.PITCH):
        of_part = shared + torch.randn(width)
        inputs[first : first + keys] = of_part / of_part.std()
    if outputs is inputs:
        inputs *= width**-0.5
    else:
        inputs *= _INPUT_STD
        outputs[tokens.PITCH : tokens.PITCH + keys] = _by_class_and_octave(width) * width**-0.5
