import pytest
import torch
from torch import nn

from adactflow import UsageError
from adactflow.backbones.vgg import vgg


@pytest.mark.parametrize(
    ("blocks", "expected_filters"),
    [(1, [32, 32]), (2, [32, 32, 64, 64]), (3, [32, 32, 64, 64, 64, 64])],
)
def test_filter_counts_match_paper(blocks, expected_filters):
    network = vgg((3, 32, 32), 10, blocks)
    filters = [layer.out_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    assert filters == expected_filters
    assert network(torch.randn(2, 3, 32, 32)).shape == (2, 10)


def test_non_image_input_raises_usage_error():
    with pytest.raises(UsageError, match=r"got \(64,\); use the mlp backbone"):
        vgg((64,), 10)


def test_image_too_small_for_blocks_raises_usage_error():
    with pytest.raises(UsageError, match=r"blocks=3 needs image sides >= 8, got \(1, 4, 4\)"):
        vgg((1, 4, 4), 10, blocks=3)
