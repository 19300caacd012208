"""Offer the zoo's controller an identity seed of your own. It takes the PPO script's flags.

python examples/custom_identity_seed.py --env-id zoo --init-from general
"""

from torch import nn

import ppo_lstm_factored as ppo
from esper_core import Branch, Site
from esper_harness.growth import IDENTITY_BLUEPRINTS, IdentitySeed, with_onward_offers
from esper_harness.runs import cli


def gated(site: Site) -> nn.Module:
    hidden = nn.Sequential(nn.Linear(site.layout.width, 16), nn.GLU())  # it gives 8 features
    return IdentitySeed(hidden, 8, source=site.layout, target=site.layout)  # which adds a last layer of zeros


def fits(site: Site) -> bool:
    return site.layout.width >= 8


def main(args: ppo.Args) -> None:
    blueprints = {**IDENTITY_BLUEPRINTS, "identity.gated": Branch(gated, fits, kind="linear")}
    ppo.main(args, with_onward_offers(blueprints), script=__file__)


if __name__ == "__main__":
    cli(ppo.Args, main)
