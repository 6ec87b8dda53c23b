import re

import pytest
import torch

from ctx_engine.kernels.launch import LayerCaches

SHAPE = (4, 2, 16, 8)


def test_offsets_address_layers_with_different_block_counts(device):
    pool = torch.empty(2048, device=device)
    caches = LayerCaches([pool[1024:].view(SHAPE), pool[4:516].view(2, *SHAPE[1:])])
    assert (caches.offsets.tolist(), caches.alignment) == ([0, -1020], 4)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (torch.empty(SHAPE, dtype=torch.bfloat16), "dtype=torch.bfloat16"),
        (torch.empty(SHAPE, device="meta"), "device=meta"),
        (torch.empty(4, 16, 2, 8).transpose(1, 2), "strides=(256, 8, 16, 1)"),
        (torch.empty(SHAPE)[..., :4], "shape[1:]=torch.Size([2, 16, 4])"),
    ],
)
def test_layers_with_different_layouts_are_rejected(other, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        LayerCaches([torch.empty(SHAPE), other])
