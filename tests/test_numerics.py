"""Arithmetic of our own, against references."""

import pytest
import torch
from scipy import stats
from torch import nn

from everyrank.exact.fixed_point import FixedPointSum
from everyrank.report.summary import over_seeds
from everyrank.tasks.cnn.model import Dropout, SmallCnn, adaptive_average_pool
from everyrank.tasks.cnn.settings import Cnn
from everyrank.tasks.cnn.task import CnnTask


class OneRank:
    def add_up(self, values):
        return values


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


def fixed_point_sum(terms):
    total = FixedPointSum([terms[0]], 40, len(terms))
    for term in terms:
        total.add([term.clone()])
    return total.take(OneRank(), torch.float64)[0]


def test_a_fixed_point_sum_has_no_order_where_a_float_sum_has():
    torch.manual_seed(0)
    terms = list(torch.randn(16, 1000) * 10 ** torch.empty(16, 1).uniform_(-6, 3))
    assert not torch.equal(sum(terms), sum(terms[::-1]))
    assert torch.equal(fixed_point_sum(terms), fixed_point_sum(terms[::-1]))
    expected = sum(term.double() for term in terms)
    torch.testing.assert_close(fixed_point_sum(terms), expected, rtol=0, atol=16 * 2**-41)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -(2.0**21), 1e30])
def test_a_term_that_could_overflow_spoils_the_sum(bad):
    assert fixed_point_sum([torch.tensor([1, 2.0**20])] * 2).tolist() == [2, 2**21]
    assert fixed_point_sum([torch.ones(2), torch.tensor([1, bad])]).isnan().all()


def test_a_weight_that_no_pass_used_gets_no_gradient():
    total = FixedPointSum([torch.ones(1)] * 2, 40, 1)
    total.add([None, torch.zeros(1)])
    assert total.take(OneRank(), torch.float32) == [None, 0]


def test_the_interval_over_seeds_matches_scipy():
    values = [0.91, 0.95, 0.94]
    row = over_seeds(values)
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert over_seeds([0.5]) == {"n": 1, "mean": 0.5}
