"""What both of PyTorch's exporters write."""

import numpy as np
import pytest
import torch
from onnx_models import agreeing, normal, steps
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    """Patches, a class token, padded attention, a feed-forward layer, and a picture again."""

    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 1, 16))
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.picture = nn.ConvTranspose2d(16, 3, 4, 2, 1)

    def forward(self, pixels, mask):
        x = self.patches(pixels).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        q, k, v = self.qkv(self.norm(x)).reshape(*x.shape[:2], 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None].expand(-1, 1, 5, 5))
        y = F.gelu(self.out(y.transpose(1, 2).reshape(x.shape)))
        return self.picture(y[:, 1:].transpose(1, 2).reshape(-1, 16, 2, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, 20), (True, 18), (True, 23)])
def test_an_export_runs_natively_and_is_fused(dynamo, opset, tmp_path):
    def feed(batch):
        return {"pixels": normal(batch, 3, 8, 8), "mask": np.arange(5) <= np.c_[1 : batch + 1]}

    torch.manual_seed(0)
    example, path = feed(2), tmp_path / "block.onnx"
    axes = {"dynamic_shapes" if dynamo else "dynamic_axes": {x: {0: "batch"} for x in example}}
    options = {"input_names": list(example), "opset_version": opset, "dynamo": dynamo, **axes}
    torch.onnx.export(
        Block().eval(), tuple(map(torch.from_numpy, example.values())), path, **options
    )
    ours = agreeing(path, map(feed, (1, 3)))
    assert not ours.summary().fallbacks
    found = [x.operation for x in steps(ours, feed(3)) if x.operation != "copy"]
    assert found[found.index("attention") :] == ["attention", "matmul", "conv2d"]
