"""An ordinary model that underfits: it mixes channels at each pixel, and never looks at the neighbours.

python ppo_lstm_factored.py --eval-only fashion-mnist --host examples/custom_host.py:build
"""

import torch.nn.functional as F
from torch import Tensor, nn


class PixelNet(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 2, stride=2), nn.GroupNorm(2, 12), nn.GELU())
        self.mix = nn.Sequential(nn.Conv2d(12, 12, 1), nn.GroupNorm(2, 12), nn.GELU())
        self.widen = nn.Sequential(nn.Conv2d(12, 24, 1), nn.GroupNorm(2, 24), nn.GELU())
        self.classifier = nn.Linear(24, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = self.widen(F.avg_pool2d(x + self.mix(x), 2))
        return self.classifier(x.mean((2, 3)))


def build(num_classes: int) -> nn.Module:
    return PixelNet(num_classes)
