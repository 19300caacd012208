"""Offer the controller one more blueprint. It takes the PPO script's flags.

python examples/custom_blueprint.py --init-from shapes
"""

from torch import nn

import ppo_lstm_factored as ppo
from esper_core import BLUEPRINTS, Blueprint, Residual
from esper_harness.runs import cli


def dilated(width: int) -> nn.Module:
    return Residual(nn.Conv2d(width, width, 3, padding=2, dilation=2, bias=False), nn.GroupNorm(1, width), nn.ReLU())


def main(args: ppo.Args) -> None:
    blueprints = {**BLUEPRINTS, "cnn.dilated": Blueprint(dilated, kind="conv", receptive_field=5)}
    ppo.main(args, blueprints, script=__file__)


if __name__ == "__main__":
    cli(ppo.Args, main)
