"""Ordinary models, as users would pass them to --host."""

import torch
import torchvision
from torch import nn


def resnet(num_classes):
    """Torchvision's ResNet-18, with every stage as narrow as the first."""

    class Narrow(torchvision.models.ResNet):
        def _make_layer(self, block, planes, *more, **options):
            return super()._make_layer(block, 64, *more, **options)

    model = Narrow(torchvision.models.resnet.BasicBlock, [2, 2, 2, 2])
    model.fc = nn.Linear(64, num_classes)
    return model


def mobilenet(num_classes):
    return torchvision.models.mobilenet_v3_small(num_classes=num_classes, width_mult=0.25)


class Encoder(nn.Module):
    def __init__(self, num_classes, batch_first=True):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 4, stride=4), nn.Linear(16, num_classes)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
        self.encoder, self.batch_first = nn.TransformerEncoder(layer, 3, enable_nested_tensor=batch_first), batch_first

    def forward(self, x):
        tokens = self.patches(x).flatten(2).permute((0, 2, 1) if self.batch_first else (2, 0, 1))
        return self.head(self.encoder(tokens).mean(int(self.batch_first)))


def sequence_first(num_classes):
    return Encoder(num_classes, batch_first=False)


class Awkward(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.act, self.unused = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Linear(1, 1)
        self.rnn, self.head = nn.GRU(144, 8, batch_first=True), nn.Linear(8, num_classes)
        nn.init.constant_(self.head.bias, 0.25)

    def forward(self, x):
        rows = self.act(self.conv(x)).view(len(x), 1, -1).unflatten(2, (2, 144))[:, 0]  # `view` needs NCHW
        return self.head(self.act(self.rnn(rows)[0][:, -1]))


def strided(num_classes, width=4):
    layers = nn.Conv2d(1, width, 3), nn.ReLU(), nn.Conv2d(width, 8, 1, stride=2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, num_classes))


def wide_strided(num_classes):
    return strided(num_classes, width=16)


def wrong_width(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(196, num_classes + 1))


class Branching(Awkward):
    def forward(self, x):
        return super().forward(x if torch.isfinite(x).all() else -x)


class Pooled(nn.Module):
    """Wraps one backbone that all instances are given, and passes a view of a weight to a submodule."""

    backbone = nn.Conv2d(1, 8, 3)

    def __init__(self, num_classes):
        super().__init__()
        self.features, self.query = self.backbone, nn.Parameter(torch.randn(1, 1, 8))
        self.pool, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, num_classes)

    def forward(self, x):
        tokens = self.features(x).flatten(2).transpose(1, 2)
        return self.head(self.pool(self.query.expand(len(x), -1, -1), tokens, tokens)[0][:, 0])


def lazy(num_classes):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.LazyLinear(num_classes))
