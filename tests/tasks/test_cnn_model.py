"""The layers of our own in the CNN, against torch's."""

import pytest
import torch
from torch import nn

from everyrank.tasks.cnn.model import Dropout, SmallCnn, adaptive_average_pool
from everyrank.tasks.cnn.settings import Cnn
from everyrank.tasks.cnn.task import CnnTask


@pytest.mark.parametrize("shape", [(7, 7), (8, 8), (1, 1), (3, 10), (56, 5)])
def test_pooling_and_its_gradient_match_torchs_layer(shape):
    images = torch.randn(2, 3, *shape, requires_grad=True)
    ours, theirs = adaptive_average_pool(images, 4), nn.AdaptiveAvgPool2d(4)(images)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, images, upstream) for out in (ours, theirs))
    )


def test_a_torchvision_model_gets_the_pooling_that_is_deterministic_on_a_gpu():
    settings = Cnn(task="cnn", dataset="d", model={"architecture": "alexnet"})
    info = {"classes": "ab", "shape": (99, 70, 3), "mean": [0.5], "std": [0.5]}
    pool, images = CnnTask(settings, info).build_model().network.avgpool, torch.randn(2, 3, 2, 9)
    assert not isinstance(pool, nn.AdaptiveAvgPool2d)
    torch.testing.assert_close(pool(images), nn.AdaptiveAvgPool2d(6)(images))


def test_the_cnn_is_the_textbook_network():
    ours = SmallCnn(1, 10, (0.5, 0.3)).eval()
    plain = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(4)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Linear(1024, 128), nn.ReLU()),
        *(nn.Dropout(0.3), nn.Linear(128, 10)),
    ).eval()
    plain.load_state_dict(dict(zip(plain.state_dict(), ours.state_dict().values(), strict=True)))
    images = torch.randn(3, 1, 28, 28)
    torch.testing.assert_close(ours(images), plain(images))


@pytest.mark.parametrize("share", [0, 0.3, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    values = Dropout(share)(torch.ones(100_000))
    assert (values == 0).float().mean() == pytest.approx(share, abs=0.005)
    assert values[values != 0].unique().tolist() == pytest.approx([1 / (1 - share)])
