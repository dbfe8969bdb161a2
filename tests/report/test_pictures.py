"""Pictures from `panels`, in the forms in which a PyTorch user has them."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from everyrank import Panel, Picture
from everyrank.report.previews import for_page
from everyrank.utils.errors import StudyError

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
COLOUR[0, :2] = [[0], [255]]
GREY, CHANNELS_FIRST = COLOUR[..., 0], torch.tensor(COLOUR).permute(2, 0, 1)


def shown(picture):
    address = for_page(Panel(pictures=[picture]), None, "")["pictures"][0]["image"]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (COLOUR, COLOUR),
        (COLOUR / 255, COLOUR),
        (Image.fromarray(COLOUR), COLOUR),
        (CHANNELS_FIRST, COLOUR),
        ((CHANNELS_FIRST / 127.5 - 1).requires_grad_()[None], COLOUR),
        (CHANNELS_FIRST[:1] / 255, GREY),
        (GREY.astype(int), GREY),
    ],
)
def test_each_usual_form_shows_the_same_pixels(given, expected):
    for picture in (given, Picture(given), (given, "a caption")):
        assert np.array_equal(shown(picture), expected)


def test_a_batch_is_not_one_picture():
    with pytest.raises(StudyError, match="make_grid"):
        shown(torch.zeros(5, 3, 8, 8))
